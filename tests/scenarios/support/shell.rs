//! Runs `sluice` on the first node as a script would.

use std::{
    io::{BufRead as _, BufReader, Read as _},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Machine, sluice_binary, within};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub errors: String,
}

impl Ended {
    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.out).with_context(|| format!("{}{}", self.out, self.errors))
    }

    pub fn json_lines(&self) -> Result<Vec<Value>> {
        let lines = self.out.lines().map(serde_json::from_str);
        Ok(lines.collect::<Result<_, _>>()?)
    }

    pub fn exits(self, code: i32) -> Result<Self> {
        let Self { out, errors, .. } = &self;
        ensure!(self.code == Some(code), "{:?}: {out}{errors}", self.code);
        Ok(self)
    }

    pub fn says(&self, text: &str) -> Result<()> {
        let all = format!("{}{}", self.out, self.errors);
        ensure!(all.contains(text), "{text:?} is not in: {all}");
        Ok(())
    }
}

/// Is killed when dropped. What it prints must fit into a pipe.
pub struct Running(Child);

impl Running {
    /// `line` is a shell's, in which `sluice` is the binary under test.
    pub fn start(lab: &Lab, line: &str) -> Result<Self> {
        let line = line.replacen("sluice ", &format!("{} ", sluice_binary()?.display()), 1);
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec {line}")]);
        command.stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        lab.node(0).enter(|| Ok(Self(command.spawn()?)))
    }

    pub fn await_listening(&mut self) -> Result<()> {
        let mut line = String::new();
        BufReader::new(self.0.stderr.as_mut().context("no stderr")?).read_line(&mut line)?;
        ensure!(line.starts_with("Listening"), "{line}");
        Ok(())
    }

    /// The lines of JSON, as it prints them.
    pub fn json_frames(&mut self) -> Result<impl Iterator<Item = Result<Value>> + use<>> {
        let lines = BufReader::new(self.0.stdout.take().context("no stdout")?).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    /// Sends SIGTERM.
    pub fn stop(&self) -> Result<()> {
        Ok(kill(
            Pid::from_raw(self.0.id().try_into()?),
            Signal::SIGTERM,
        )?)
    }

    /// Sends SIGTERM, and waits for its end.
    pub fn terminate(self) -> Result<Ended> {
        self.stop()?;
        self.end_amid(|| Ok(()))
    }

    /// Waits for its end, and meanwhile repeats `work`.
    pub fn end_amid(mut self, mut work: impl FnMut() -> Result<()>) -> Result<Ended> {
        let status = within(Duration::from_mins(1), "the command ends", || {
            work()?;
            self.0.try_wait()?.context("it still runs")
        })?;
        let (mut out, mut errors) = (String::new(), String::new());
        (self.0.stdout.take().context("no stdout")?).read_to_string(&mut out)?;
        (self.0.stderr.take().context("no stderr")?).read_to_string(&mut errors)?;
        Ok(Ended {
            code: status.code(),
            out,
            errors,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if the process is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn run(lab: &Lab, line: &str) -> Result<Ended> {
    let ended = Running::start(lab, line)?.end_amid(|| Ok(()));
    ended.with_context(|| line.to_owned())
}

/// The exit code of a command whose reader has gone, as `head` does.
pub fn code_with_no_reader(lab: &Lab, subcommand: &str) -> Result<Option<i32>> {
    let (_, pipe) = std::io::pipe()?;
    let mut command = Command::new(sluice_binary()?);
    command.arg(subcommand).stdout(pipe);
    lab.node(0).enter(|| Ok(command.status()?.code()))
}

/// Fails unless `found` has every field that `expected` has, with the same value.
pub fn has(found: &Value, expected: &Value) -> Result<()> {
    fn includes(found: &Value, expected: &Value) -> bool {
        match (found, expected) {
            (_, Value::Object(fields)) => fields.iter().all(|(k, v)| includes(&found[k], v)),
            (Value::Array(found), Value::Array(expected)) => {
                found.len() == expected.len()
                    && found.iter().zip(expected).all(|(a, b)| includes(a, b))
            }
            _ => found == expected,
        }
    }
    ensure!(includes(found, expected), "{found:#} lacks {expected:#}");
    Ok(())
}

/// Runs `script` on a machine that never had an agent, and returns all that it printed.
pub fn run_script(machine: &Machine, script: &str) -> Result<String> {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("({script}) 2>&1; echo status $?")]);
    machine.output(shell.env("sluice", sluice_binary()?), "")
}
