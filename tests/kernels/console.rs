//! Runs a script in a guest, and follows it on the console.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::vm::{ENDED, Vm};

const LIMIT: Duration = Duration::from_mins(20);

/// Prints what the guest prints, and fails if a line of `script` does. The script finds this
/// program as `kernels`.
pub fn run(mut vm: Vm, script: &str) -> Result<()> {
    vm.files.program(&env::current_exe()?, "/bin/kernels")?;
    vm.files.program(&lab::sluice_binary()?, "/bin/sluice")?;
    let boot = vm.into_command(script)?;
    let mut qemu = Command::new("timeout")
        .arg(LIMIT.as_secs().to_string())
        .arg(boot.get_program())
        .args(boot.get_args())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("starting QEMU")?;
    let console = BufReader::new(qemu.stdout.take().context("no console")?);
    let mut ending = None;
    for line in console.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        if let Some((_, code)) = line.split_once(ENDED) {
            ending = Some(code.to_owned());
            // All is heard, so init may end. The kernel then panics, which ends QEMU.
            writeln!(qemu.stdin.as_ref().context("no keyboard")?)?;
        } else if ending.is_none() {
            println!("{line}");
        }
    }
    let status = qemu.wait()?;
    ensure!(status.code() != Some(124), "the guest ran for {LIMIT:?}");
    let code = ending.with_context(|| format!("the guest crashed, or QEMU did: {status}"))?;
    ensure!(code == "0", "{ENDED}{code}");
    Ok(())
}
