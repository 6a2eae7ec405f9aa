//! What a Service means to its clients.

pub mod affinity;
pub mod algorithms;
pub mod balancing;
pub mod conflicts;
pub mod endings;
pub mod failover;
pub mod inbound;
pub mod reachability;
pub mod refusal;
pub mod unmatched;
pub mod weights;

pub fn scenarios() -> Vec<lab::Scenario> {
    [
        affinity::scenarios(),
        algorithms::scenarios(),
        balancing::scenarios(),
        conflicts::scenarios(),
        endings::scenarios(),
        failover::scenarios(),
        inbound::scenarios(),
        reachability::scenarios(),
        refusal::scenarios(),
        unmatched::scenarios(),
        weights::scenarios(),
    ]
    .concat()
}
