//! What a process and the kernel use.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lab::Node;
use nix::{time::ClockId, unistd::Pid};
use serde_json::Value;

const GLANCE: Duration = Duration::from_millis(100);

/// In MiB. kube-proxy's children, `nft` and `iptables-restore`, are not counted.
pub fn peak_memory(pid: u32) -> Result<f64> {
    mebibytes(&format!("/proc/{pid}/status"), &["VmHWM:"])
}

/// The whole machine's, in MiB, so only a difference on a quiet machine means anything.
pub fn kernel_memory() -> Result<f64> {
    mebibytes("/proc/meminfo", &["SUnreclaim:", "VmallocUsed:", "Percpu:"])
}

/// The same, once it has stopped falling: the kernel frees rules and maps in its own time.
pub fn settled_kernel_memory() -> Result<f64> {
    let mut last = kernel_memory()?;
    for _ in 0..20 {
        thread::sleep(5 * GLANCE);
        let before = std::mem::replace(&mut last, kernel_memory()?);
        if before - last < 0.5 {
            break;
        }
    }
    Ok(last)
}

fn mebibytes(file: &str, fields: &[&str]) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let size = |field: &&str| {
        let line = text
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        Ok(line
            .with_context(|| format!("{file} has no {field}"))?
            .trim()
            .parse::<f64>()?
            / 1024.0)
    };
    fields.iter().map(size).sum()
}

/// In MiB, as the kernel accounts for them.
pub fn maps_memory(node: &Node) -> Result<f64> {
    let pins = node
        .enter(|| Ok(fs::read_dir("/sys/fs/bpf/sluice/maps")?.collect::<Result<Vec<_>, _>>()?))?;
    let size = |pin: &fs::DirEntry| {
        let map = node.run(&format!(
            "bpftool -j map show pinned {}",
            pin.path().display()
        ))?;
        let bytes = map.parse::<Value>()?["bytes_memlock"].as_f64();
        Ok(bytes.context("bpftool gives no size")? / f64::from(1 << 20))
    };
    pins.iter().map(size).sum()
}

/// Of all its threads, also those that have ended.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.try_into()?))?;
    Ok(clock.now()?.into())
}

/// Waits, within reason, until the process has no children and does next to nothing.
pub fn await_rest(pid: u32) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(30) {
        let before = cpu_time(pid)?;
        thread::sleep(GLANCE);
        if cpu_time(pid)?.saturating_sub(before) < GLANCE / 20 && !has_children(pid)? {
            break;
        }
    }
    Ok(())
}

fn has_children(pid: u32) -> Result<bool> {
    let parent = format!("\nPPid:\t{pid}\n");
    let mut processes = fs::read_dir("/proc")?.flatten();
    Ok(processes.any(|it| {
        fs::read_to_string(it.path().join("status")).is_ok_and(|it| it.contains(&parent))
    }))
}
