//! Pins threads to cores.

use anyhow::{Context, Result};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::{Pid, getppid},
};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Runs `work` on the `nth` core from the last, since the first takes most of the interrupts. Only
/// this thread is pinned, and only for so long, so that no daemon inherits the core.
pub fn on_core<T>(nth: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (before, allowed) = (
        sched_getaffinity(THIS_THREAD)?,
        sched_getaffinity(getppid())?,
    );
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut one = CpuSet::new();
    one.set(cores.nth_back(nth).context("there are too few cores")?)?;
    sched_setaffinity(THIS_THREAD, &one)?;
    let result = work();
    sched_setaffinity(THIS_THREAD, &before)?;
    result
}
