//! The commands that explain, check and watch a node.

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
