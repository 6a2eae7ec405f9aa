//! Stale UDP flows, in conntrack and in the maps.

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
