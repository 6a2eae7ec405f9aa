//! The reasons behind a result of `sluice explain`.

use proxy_common::service::{ClientPolicy, EndpointState as State, EndpointStatus};

pub const NO_FRONTEND: &str = "no_frontend";
pub const NO_HOST_ROUTE: &str = "no_host_route";

pub fn advice(reason: &str) -> &'static str {
    match reason {
        NO_FRONTEND => "no Service has this address, port and protocol, so Sluice lets it pass",
        NO_HOST_ROUTE => "the host has no route to this address; add one for the Service range",
        "no_endpoints" => "no endpoint is ready; check the Service's selector and its pods' probes",
        "no_local_endpoints" => "the traffic policy is Local, and this node has no ready endpoint",
        "unknown_port" => "the ClusterIP has no such port in this protocol",
        "source_not_allowed" => "the client is outside loadBalancerSourceRanges",
        _ => "the maps changed meanwhile; ask again",
    }
}

/// Why an endpoint gets no new flow of a client with this policy.
pub fn exclusion(state: EndpointStatus, policy: ClientPolicy) -> Option<&'static str> {
    let is_draining = state.contains(State::SERVING | State::TERMINATING);
    Some(if state.is_eligible(policy) {
        return None;
    } else if policy.contains(ClientPolicy::LOCAL_SET) && !state.contains(State::ON_THIS_NODE) {
        "it is on another node, and the traffic policy is Local"
    } else if state.passed_over.sets().is_eligible(policy) {
        "it does not answer, and is passed over"
    } else if state.weight == 0 {
        "its weight is 0"
    } else if state.contains(State::READY) {
        "topology hints prefer others"
    } else if is_draining {
        "it is terminating, and others are ready"
    } else if state.contains(State::TERMINATING) {
        "it is terminating, and no longer serves"
    } else {
        "it is not ready"
    })
}
