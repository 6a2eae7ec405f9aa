//! Which endpoints get new flows.

use std::collections::BTreeMap;

use proxy_common::{
    net::{Address, L4Addr},
    service::{EndpointState as State, EndpointStatus},
};

use super::{Family, node_state::NodeState};
use crate::model::{
    Name,
    peer::Peers,
    service::Port,
    slice::{Endpoint, Hint, Hints, Slice},
};

/// Every endpoint of `port`, marked with the sets that it is in.
pub fn of_port(
    port: &Port,
    family: Family,
    slices: &[&Slice],
    needs_local_set: bool,
    node: &NodeState,
) -> BTreeMap<L4Addr, EndpointStatus> {
    let endpoints = distinct(port, family, slices, node);
    // One of weight 0 keeps its flows, and has no say in who gets the new ones.
    let all = || endpoints.iter().map(|it| it.1).filter(|it| it.weight > 0);
    let is_local = |endpoint: &Endpoint| node.hosts(endpoint);

    let cluster_conditions = usable(all());
    let ready = all().filter(|endpoint| endpoint.conditions.contains(State::READY));
    let in_topology = topology(&ready, node);
    let local_conditions = usable(all().filter(|endpoint| is_local(endpoint)));

    let state = |endpoint: &Endpoint| {
        let mut state = endpoint.conditions;
        state.set(State::ON_THIS_NODE, is_local(endpoint));
        state.set(State::ON_UNKNOWN_NODE, endpoint.node.is_none());
        state.set(State::ON_POD_NETWORK, node.is_on_pod_network(endpoint));
        state.set(
            State::IN_CLUSTER_SET,
            state.contains(cluster_conditions) && in_topology(endpoint),
        );
        state.set(
            State::IN_LOCAL_SET,
            needs_local_set && is_local(endpoint) && state.contains(local_conditions),
        );
        if endpoint.weight == 0 {
            state.remove(State::IN_ANY_SET);
        }
        EndpointStatus {
            weight: endpoint.weight,
            ..state.into()
        }
    };
    endpoints
        .iter()
        .map(|(socket, endpoint)| (*socket, state(endpoint)))
        .collect()
}

/// The address of each remote endpoint's node, if that has one in this family.
pub fn homes(
    port: &Port,
    family: Family,
    slices: &[&Slice],
    node: &NodeState,
    peers: &Peers,
) -> BTreeMap<L4Addr, Address> {
    let home = |(socket, endpoint): (L4Addr, &Endpoint)| {
        let name = endpoint.node.as_deref().filter(|_| !node.hosts(endpoint))?;
        let mut ips = peers.get(&Name::new("", name))?.ips.iter().copied();
        Some((socket, ips.find(|&ip| family.has(ip))?.into()))
    };
    let endpoints = distinct(port, family, slices, node).into_iter();
    endpoints.filter_map(home).collect()
}

/// Ports join on name and protocol. A socket that is listed twice is one endpoint, and the copy
/// that counts does not depend on the order of the slices.
fn distinct<'a>(
    port: &Port,
    family: Family,
    slices: &[&'a Slice],
    node: &NodeState,
) -> Vec<(L4Addr, &'a Endpoint)> {
    let rank = |endpoint: &'a Endpoint| {
        let is_staying = !endpoint.conditions.contains(State::TERMINATING);
        (
            is_staying,
            endpoint.conditions.contains(State::READY),
            node.hosts(endpoint),
            endpoint,
        )
    };
    let mut endpoints = Vec::new();
    for slice in slices {
        let targets = slice.ports.iter();
        for target in
            targets.filter(|target| target.name == port.name && target.protocol == port.protocol)
        {
            for endpoint in slice
                .endpoints
                .iter()
                .filter(|endpoint| family.has(endpoint.ip))
            {
                let socket = L4Addr::new(endpoint.ip.into(), target.number, port.protocol);
                endpoints.push((socket, endpoint));
            }
        }
    }
    endpoints.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| rank(b.1).cmp(&rank(a.1))));
    endpoints.dedup_by_key(|it| it.0);
    endpoints
}

/// The ready endpoints, or if there is none, those that still serve while they terminate.
fn usable<'a>(mut endpoints: impl Iterator<Item = &'a Endpoint>) -> State {
    if endpoints.any(|endpoint| endpoint.conditions.contains(State::READY)) {
        State::READY
    } else {
        State::SERVING | State::TERMINATING
    }
}

/// Node hints count first, then zone hints. Either kind counts only if every ready endpoint has
/// it and one of them names this node or its zone.
fn topology<'a>(
    ready: &(impl Iterator<Item = &'a Endpoint> + Clone),
    node: &NodeState,
) -> impl Fn(&Endpoint) -> bool {
    type Kind = fn(&Hints) -> &[Hint];
    let names = |endpoint: &Endpoint, kind: Kind, ours: &str| {
        let hints = endpoint
            .hints
            .as_deref()
            .map(kind)
            .filter(|hints| !hints.is_empty())?;
        Some(hints.iter().any(|hint| &*hint.name == ours))
    };
    let kinds: [(Kind, Option<&str>); 2] = [
        (|hints| &hints.for_nodes, Some(&node.name)),
        (|hints| &hints.for_zones, node.zone.as_deref()),
    ];
    let binding = kinds.into_iter().find_map(|(kind, ours)| {
        let ours = ours?;
        let one_names_us = ready.clone().try_fold(false, |any, endpoint| {
            Some(names(endpoint, kind, ours)? || any)
        })?;
        one_names_us.then_some((kind, ours))
    });
    move |endpoint| binding.is_none_or(|(kind, ours)| names(endpoint, kind, ours) == Some(true))
}
