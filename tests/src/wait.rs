//! Waiting for a condition, never for a length of time.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// Long enough for a loaded machine; only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(5);

/// Repeats `attempt` until it succeeds, or gives up with its last error.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(DEADLINE, what, attempt)
}

/// Like [`eventually`], with another deadline.
pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (start, limit) = (Instant::now(), crate::confine::stretched(limit));
    loop {
        let result = attempt();
        if result.is_ok() || start.elapsed() > limit {
            return result.with_context(|| format!("waited {limit:?} until {what}"));
        }
        thread::sleep(PAUSE);
    }
}
