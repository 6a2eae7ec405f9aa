//! The API server at its worst, and the maps beside it.

mod access;
mod annotations;
mod beginnings;
mod drift;
mod growth;
mod lists;
mod manners;
mod outages;
mod scale;
mod slots;
mod verify;

use lab::{Scenario, Shape};

/// None of this should depend on the network, the fast path or the family.
pub fn scenarios() -> Vec<Scenario> {
    let topics = [
        access::scenarios(),
        manners::scenarios(),
        beginnings::scenarios(),
        outages::scenarios(),
        drift::scenarios(),
        verify::scenarios(),
        scale::scenarios(),
        slots::scenarios(),
        growth::scenarios(),
        lists::scenarios(),
        annotations::scenarios(),
    ];
    let all = topics.into_iter().flatten();
    all.map(|scenario| scenario.only(Shape::is_default).in_one_family())
        .collect()
}
