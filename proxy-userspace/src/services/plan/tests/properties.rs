//! What holds for any endpoints at all.

use std::sync::LazyLock;

use proptest::{collection::vec, option, prelude::*, sample};
use proxy_common::{net::Protocol, service::EndpointState as State};

use super::*;
use crate::model::{
    slice,
    slice::{Endpoint, Hint, Hints},
};

/// From so few addresses that copies are common.
fn endpoint() -> impl Strategy<Value = Endpoint> {
    let hints = |names: [&str; 2]| {
        let hints = names.map(|name| Hint { name: name.into() });
        sample::subsequence(hints.to_vec(), 0..=2)
    };
    let conditions = State::READY | State::SERVING | State::TERMINATING;
    let node = option::of(sample::select(&["here", "there"]));
    let hints = option::weighted(0.9, (hints(["here", "there"]), hints(["east", "west"])));
    (1..6_u8, any::<u8>(), node, hints).prop_map(move |(host, bits, node, hints)| Endpoint {
        ip: [10, 244, 0, host].into(),
        conditions: State::from_bits_truncate(bits) & conditions,
        node: node.map(Into::into),
        weight: 100,
        hints: hints.map(|(for_nodes, for_zones)| {
            Box::new(Hints {
                for_nodes,
                for_zones,
            })
        }),
    })
}

fn planned(slices: &[&[Endpoint]]) -> PortPlan {
    static WEB: LazyLock<(Cluster, NodeState)> = LazyLock::new(|| {
        let web = web("internalTrafficPolicy: Local, ports: [{port: 80}]");
        (cluster(&web), Setup::default().node_state())
    });
    let ((cluster, node), name) = (&*WEB, Name::new("default", "web"));
    let slice = |endpoints: &&[Endpoint]| Slice {
        trigger: None,
        misannotation: None,
        service: name.clone(),
        ports: [slice::Port {
            name: String::new(),
            protocol: Protocol::TCP,
            number: 8080,
        }]
        .into(),
        endpoints: (*endpoints).into(),
    };
    let slices = slices.iter().map(slice).collect::<Vec<_>>();
    let web = cluster.service(&name).unwrap();
    service(&name, web, &slices.iter().collect::<Vec<_>>(), node, None)
        .ports
        .remove(0)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn order_and_slicing_do_not_matter(
        mut all in vec(endpoint(), 0..8),
        size in 1..4_usize,
    ) {
        let as_they_came = planned(&all.chunks(size).collect::<Vec<_>>());
        all.sort();
        prop_assert_eq!(as_they_came, planned(&[&all]));
    }

    #[test]
    fn hints_never_leave_a_service_without_backends(all in vec(endpoint(), 0..8)) {
        let plan = planned(&[&all]);
        let is_usable = |state: &EndpointStatus| {
            state.contains(State::READY) || state.contains(State::SERVING | State::TERMINATING)
        };
        let has_backends = plan.set(State::IN_CLUSTER_SET).next().is_some();
        prop_assert_eq!(has_backends, plan.endpoints.values().any(is_usable));
    }

    /// Otherwise a UDP flow would pick again on every check.
    #[test]
    fn whoever_gets_new_flows_keeps_them(all in vec(endpoint(), 0..8)) {
        for state in planned(&[&all]).endpoints.values() {
            let gets_flows = state.intersects(State::IN_CLUSTER_SET | State::IN_LOCAL_SET);
            prop_assert!(state.keeps_flows() || !gets_flows);
        }
    }

    #[test]
    fn local_set_owes_nothing_to_other_nodes(mut all in vec(endpoint(), 0..8)) {
        all.sort();
        all.dedup_by_key(|endpoint| endpoint.ip);
        let with_others = planned(&[&all]);
        all.retain(|endpoint| endpoint.node.as_deref() == Some("here"));
        let alone = planned(&[&all]);
        prop_assert!(with_others.set(State::IN_LOCAL_SET).eq(alone.set(State::IN_LOCAL_SET)));
    }
}
