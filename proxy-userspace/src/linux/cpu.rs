//! The CPU time by which a thread paces its own work.

use std::time::Duration;

use nix::time::ClockId;

/// What this thread has used. A busy node keeps it waiting, and that must not earn it a rest.
pub fn cpu_time() -> Duration {
    (ClockId::CLOCK_THREAD_CPUTIME_ID.now()).map_or(Duration::ZERO, Duration::from)
}
