//! Decides, in pure functions, whether Sluice could have served one flow as kube-proxy did.

use std::net::IpAddr;

use ipnet::IpNet;
use proxy_common::{
    net::L4Addr,
    service::{ClientKind, ClientPolicy, EndpointState},
};

use crate::{linux::conntrack::Entry, model::route::Route, services::plan::node_state::NodeState};

/// The client's port is left out, so that many flows are judged as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub client: IpAddr,
    pub destination: L4Addr,
    pub backend: L4Addr,
    /// The client's address as the backend sees it.
    pub source: IpAddr,
}

impl Flow {
    pub fn of(entry: &Entry) -> Self {
        Self {
            client: entry.original.source.ip(),
            destination: entry.original.to(),
            backend: entry.reply.from(),
            source: entry.reply.destination.ip(),
        }
    }

    pub fn is_translated(&self) -> bool {
        self.backend != self.destination
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is no Service's flow.
    Unrelated,
    Same,
    /// The backend is right. The source was changed, which the CNI may have done and would still do.
    SameButForSource,
    Differs(Difference),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    NotServed,
    NotTranslated,
    SourceNotAllowed,
    NoEndpoints,
    OtherBackend,
    Masqueraded,
    NotMasqueraded,
}

impl Difference {
    /// Its name in JSON, and its words.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::NotServed => ("not_served", "would not serve this address"),
            Self::NotTranslated => ("not_translated", "would take what kube-proxy leaves alone"),
            Self::SourceNotAllowed => ("source_not_allowed", "would drop this client"),
            Self::NoEndpoints => ("no_endpoints", "would have no endpoint for this client"),
            Self::OtherBackend => ("other_backend", "would not pick this backend"),
            Self::Masqueraded => ("masqueraded", "would hide the client's address"),
            Self::NotMasqueraded => ("not_masqueraded", "would keep the client's address"),
        }
    }
}

pub fn is_within(ranges: &[IpNet], ip: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&ip))
}

pub fn is_local(node: &NodeState, ip: IpAddr) -> bool {
    ip.is_loopback() || node.addresses.iter().any(|&(own, _)| own == ip)
}

pub fn judge(flow: &Flow, client: ClientKind, route: &Route, node: &NodeState) -> Verdict {
    use Difference::{
        Masqueraded, NoEndpoints, NotMasqueraded, NotTranslated, OtherBackend, SourceNotAllowed,
    };

    let (policy, port) = (route.frontend.policy(client), &route.port);
    let mut eligible = (port.endpoints.iter()).filter(|(_, state)| state.is_eligible(policy));
    let has_any = eligible.clone().next().is_some();
    let Some(&(_, state)) = eligible.find(|(backend, _)| *backend == flow.backend) else {
        return Verdict::Differs(match has_any {
            _ if !flow.is_translated() => NotTranslated,
            true => OtherBackend,
            false => NoEndpoints,
        });
    };
    if policy.contains(ClientPolicy::CHECK_SOURCE) && !is_within(&port.source_ranges, flow.client) {
        return Verdict::Differs(SourceNotAllowed);
    }
    let backend = flow.backend.address.ip();
    // A packet for the node itself is never masqueraded. Direct return is meant to differ.
    if is_local(node, backend) || policy.contains(ClientPolicy::DIRECT_RETURN) {
        return Verdict::Same;
    }
    let would_masquerade = policy.contains(ClientPolicy::MASQUERADE) || flow.client == backend;
    let is_left_alone_by_cni = state.contains(EndpointState::ON_POD_NETWORK)
        && (state.contains(EndpointState::ON_THIS_NODE)
            || is_within(&node.pod_network, flow.client));
    match (would_masquerade, flow.source != flow.client) {
        // The host's address may be the very one that masquerade picks.
        (true, false) if !is_local(node, flow.client) => Verdict::Differs(Masqueraded),
        (false, true) if is_left_alone_by_cni => Verdict::Differs(NotMasqueraded),
        (false, true) => Verdict::SameButForSource,
        _ => Verdict::Same,
    }
}

#[cfg(test)]
mod tests {
    use proxy_common::{net::Protocol, node::AddressRole, service::Frontend};

    use super::{Difference::*, Verdict::*, *};
    use crate::model::route::ServicePort;

    const NODE: &str = "192.0.2.1";
    const FRONTEND: &str = "10.96.0.1";
    const CLIENT: &str = "10.244.0.9";
    const STRANGER: &str = "203.0.113.9";
    const NEAR: &str = "10.244.0.2";
    const FAR: &str = "10.244.1.2";
    const ABROAD: &str = "198.51.100.2";

    fn verdict(policy: ClientPolicy, [client, backend, source]: [&str; 3]) -> Verdict {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let socket = |text| L4Addr::new(ip(text).into(), 80, Protocol::TCP);
        let pods: IpNet = "10.244.0.0/16".parse().unwrap();
        let node = NodeState {
            addresses: vec![(ip(NODE), AddressRole::LOCAL)],
            pod_network: vec![pods],
            ..NodeState::default()
        };
        let (pod, here) = (EndpointState::ON_POD_NETWORK, EndpointState::ON_THIS_NODE);
        let abroad = EndpointState::empty();
        let endpoints = [
            (NEAR, pod | here),
            (FAR, pod),
            (NODE, here),
            (ABROAD, abroad),
        ];
        let port = ServicePort {
            endpoints: endpoints
                .map(|(at, state)| (socket(at), (state | EndpointState::IN_CLUSTER_SET).into()))
                .into(),
            source_ranges: [pods].into(),
            ..ServicePort::default()
        };
        let route = Route {
            frontend: Frontend {
                outside: policy,
                ..Frontend::default()
            },
            port: port.into(),
        };
        let flow = Flow {
            client: ip(client),
            destination: socket(FRONTEND),
            backend: socket(backend),
            source: ip(source),
        };
        judge(&flow, ClientKind::OUTSIDE, &route, &node)
    }

    #[test]
    fn a_flow_differs_only_by_what_the_proxy_decides() {
        let (plain, hidden) = (ClientPolicy::empty(), ClientPolicy::MASQUERADE);
        let (local, guarded) = (ClientPolicy::LOCAL_SET, ClientPolicy::CHECK_SOURCE);
        for (policy, flow, expected) in [
            (plain, [CLIENT, FAR, CLIENT], Same),
            (plain, [CLIENT, "10.244.1.3", CLIENT], Differs(OtherBackend)),
            (plain, [CLIENT, FRONTEND, CLIENT], Differs(NotTranslated)),
            (local, [CLIENT, FAR, CLIENT], Differs(NoEndpoints)),
            (guarded, [CLIENT, FAR, CLIENT], Same),
            (
                guarded,
                [STRANGER, FAR, STRANGER],
                Differs(SourceNotAllowed),
            ),
            (plain, [CLIENT, FAR, NODE], Differs(NotMasqueraded)),
            (plain, [STRANGER, NEAR, NODE], Differs(NotMasqueraded)),
            (plain, [CLIENT, ABROAD, NODE], SameButForSource),
            (plain, [NEAR, NEAR, NODE], Same),
            (hidden, [CLIENT, FAR, CLIENT], Differs(Masqueraded)),
            (hidden, [NODE, FAR, NODE], Same),
            (hidden, [STRANGER, NODE, STRANGER], Same),
        ] {
            assert_eq!(verdict(policy, flow), expected, "{policy:?} {flow:?}");
        }
    }
}
