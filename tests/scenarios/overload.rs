//! Full tables and floods.

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
