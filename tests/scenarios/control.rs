//! The API server at its worst, and the maps beside it.

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
