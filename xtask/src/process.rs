//! Running other programs.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::toolchain;

pub fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

pub fn target_dir() -> Result<PathBuf> {
    let chosen = env::var_os("CARGO_TARGET_DIR").map(std::path::absolute);
    Ok(chosen
        .transpose()?
        .unwrap_or_else(|| workspace().join("target")))
}

/// Where the programs that set-up installs outside the system's folders are found.
pub fn tools_bin() -> PathBuf {
    toolchain::tools_dir().join("bin")
}

/// `PATH`, with our own tools and the administrator's.
pub fn search_path() -> OsString {
    let mut path = tools_bin().into_os_string();
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn is_installed(program: &str) -> bool {
    which::which_in(program, Some(search_path()), workspace()).is_ok()
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path());
    command
}

/// `cargo ARGS`, split at spaces.
pub fn cargo(args: &str) -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` describes xtask in these. Build scripts that watch them, as ring's does,
    // would rebuild after every switch between `cargo xtask` and plain cargo.
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&*name);
        }
    }
    cargo.args(args.split(' '));
    cargo
}

pub trait Run {
    /// Runs to the end, on this terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs to the end, and returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs in silence.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit())
            .stdin(Stdio::inherit())
            .read()
            .map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let program = Path::new(self.get_program())
            .file_name()
            .unwrap_or_default();
        let words = [program].into_iter().chain(self.get_args());
        let line = words
            .map(OsStr::to_string_lossy)
            .collect::<Vec<_>>()
            .join(" ");
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("running `{line}`"))?;
        ensure!(
            output.status.success(),
            "`{line}` ended with {}",
            output.status
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}
