//! From kube-proxy to Sluice, and back.

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
