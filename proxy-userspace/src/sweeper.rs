//! Removes stale and expired flows. The sweeper has threads of its own, and never holds up
//! programming.
//!
//! [`stale`] deletes conntrack's UDP entries after each change that concerns them, and
//! [`attempts`] those of connections that began with no table. [`expiry`] walks the programs' maps
//! now and then.

mod attempts;
pub mod deleted;
pub mod expiry;
mod idle;
mod loads;
mod metrics;
pub mod stale;
mod view;

pub use self::metrics::Metrics;
