//! The agent dies, is upgraded or is meddled with, and the traffic goes on.

pub mod kernel;

use lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    Vec::new()
}
