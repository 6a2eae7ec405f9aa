//! Frees what no packet will. It has threads of its own, and never holds up programming.
//!
//! [`expiry`] walks the flow maps now and then. [`stale`] walks conntrack's UDP entries after each
//! change that concerns them.

pub mod expiry;
mod loads;
mod metrics;
pub mod stale;
mod view;

pub use self::metrics::Metrics;
