//! Child processes: those that run to their end, and those that stay.

use std::{
    env,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::wait::{eventually, within};

const START_UP: Duration = Duration::from_mins(1);
const TAIL_LINES: usize = 30;

/// Runs `command` on `input` and returns what it printed. A failure carries its complaint.
pub fn output_of(command: &mut Command, input: &str) -> Result<String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("running {}", command.get_program().display()))?;
    let fed = child
        .stdin
        .take()
        .context("no stdin")?
        .write_all(input.as_bytes());
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{input}",
        complaint.trim()
    );
    fed?;
    Ok(String::from_utf8(output.stdout)?)
}

/// The last lines of a log.
pub fn tail(log: &str) -> String {
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// A background process, killed when dropped.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts `command` with a bare environment, appending its output to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let child = command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            // Out of reach of a Ctrl-C in the demo's shell.
            .process_group(0)
            .spawn()
            .with_context(|| format!("starting {}", command.get_program().display()))?;
        Ok(Self {
            child,
            log: log.to_owned(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("the process ended with {status}"),
            None => Ok(()),
        }
    }

    /// Waits until `check` passes, but not for a process that has ended.
    pub fn await_ready(&mut self, name: &str, mut check: impl FnMut() -> Result<()>) -> Result<()> {
        within(START_UP, "it is ready", || match self.ensure_running() {
            Ok(()) => check().map(Ok),
            Err(ended) => Ok(Err(ended)),
        })
        .flatten()
        .with_context(|| {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            format!("starting {name}, which logged:\n{}", tail(&log))
        })
    }

    /// Sends SIGTERM and waits for the end.
    pub fn terminate(mut self) -> Result<ExitStatus> {
        self.ensure_running()?;
        kill(Pid::from_raw(self.pid().try_into()?), Signal::SIGTERM)?;
        eventually("SIGTERM ends the process", || {
            self.child.try_wait()?.context("it still runs")
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Both fail only if the process is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
