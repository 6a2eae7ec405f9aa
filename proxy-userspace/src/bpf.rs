//! What Sluice keeps in the kernel. It is all pinned, so it outlives the agent.

pub mod filter;
pub mod flows;
mod growth;
pub mod lookup;
mod mapped;
pub mod maps;
pub mod migration;
pub mod pins;
pub mod programs;
pub mod records;
pub mod syscall;
pub mod table;

use nix::time::ClockId;
use proxy_common::time::Instant;

/// The programs' clock.
pub fn now() -> anyhow::Result<Instant> {
    let since_boot = std::time::Duration::from(ClockId::CLOCK_MONOTONIC_COARSE.now()?);
    Ok(Instant::from_nanos(since_boot.as_nanos().try_into()?))
}
