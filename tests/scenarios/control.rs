//! The API server at its worst, and the maps beside it.

mod annotations;
pub mod contents;

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [annotations::scenarios()].concat()
}
