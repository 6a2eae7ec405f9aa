use std::{net::IpAddr, sync::Arc};

use proptest::{collection::vec, prelude::*};
use proxy_common::{
    balance::Algorithm,
    net::{L4Addr, Protocol},
    service::{ClientPolicy, EndpointState, EndpointStatus, Frontend, FrontendKind, PassedOver},
};

use super::*;
use crate::model::route::{Route, ServicePort};

fn node() -> Node {
    Node {
        masquerade_mark: 1 << 14,
        pod_sources: vec!["10.244.0.0/16".parse().unwrap()],
        ..Node::default()
    }
}

fn socket(octets: [u8; 4], port: u16) -> L4Addr {
    L4Addr::new(IpAddr::from(octets).into(), port, Protocol::TCP)
}

fn route(states: &[u8], policies: [u8; 3], affinity: u32, algorithm: Algorithm) -> Route {
    let endpoint = |(host, &bits): (u8, &u8)| {
        (
            socket([10, 244, 0, host], 80),
            EndpointStatus {
                weight: u16::from(bits % 3) + 1,
                passed_over: PassedOver::from_bits_truncate(bits << 3 & !bits & 0x60),
                ..EndpointState::from_bits_retain(bits).into()
            },
        )
    };
    let [pods, host, outside] = policies.map(ClientPolicy::from_bits_truncate);
    let endpoints = (1..).zip(states).map(endpoint).collect();
    Route {
        frontend: Frontend {
            kind: FrontendKind::CLUSTER_IP,
            pods,
            host,
            outside,
            ..Frontend::default()
        },
        port: Arc::new(ServicePort {
            endpoints,
            affinity,
            algorithm,
            fails_over: states.iter().any(|bits| bits & 0x0c != 0),
            ..ServicePort::default()
        }),
    }
}

fn changes() -> impl Strategy<Value = Vec<RouteChange>> {
    let route = (
        vec(any::<u8>(), 0..4),
        any::<[u8; 3]>(),
        0..2_u32,
        0..4_usize,
    )
        .prop_map(|(states, policies, affinity, n)| {
            route(&states, policies, affinity, Algorithm::ALL[n])
        });
    let frontend =
        (0..2_u8, 1..4_u16).prop_map(|(host, port)| socket([10 * host, 0, 0, host], port));
    proptest::collection::btree_map(frontend, proptest::option::of(route), 0..4)
        .prop_map(Vec::from_iter)
}

/// Does what the kernel would, and fails where the kernel would refuse.
fn carry_out(table: &mut Contents, changes: &Changes<'_>) {
    fn set<V: Clone>(all: &mut BTreeMap<String, V>, name: &str, exists: bool, new: Option<&V>) {
        assert_eq!(all.remove(name).is_some(), exists);
        all.extend(new.map(|new| (name.to_owned(), new.clone())));
    }
    for change in &changes.sets {
        set(
            &mut table.sets,
            change.name,
            change.found.is_some(),
            change.wanted,
        );
    }
    for change in &changes.chains {
        set(
            &mut table.chains,
            change.name,
            change.found.is_some(),
            change.wanted,
        );
    }
    for changes in &changes.elements {
        let old = table.elements.remove(changes.set).unwrap_or_default();
        let mut all: BTreeMap<_, _> = old.beyond(None).iter().collect();
        for (key, _) in changes.gone.iter() {
            assert!(all.remove(key).is_some());
        }
        for (key, value) in changes.new.iter() {
            assert!(all.insert(key, value).is_none());
        }
        for (key, value) in all {
            table.add_element(changes.set, key, value);
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_changes_lead_to_the_table_of_a_fresh_start(steps in vec(changes(), 1..8)) {
        let (mut stepwise, mut fresh) = (Layout::default(), Layout::default());
        stepwise.replace(&[], node());
        let mut table = stepwise.whole();
        for step in &steps {
            let [before, after] = stepwise.change(step, node());
            carry_out(&mut table, &Changes::between(&before, &after));
            fresh.replace(step, node());
            prop_assert_eq!(Changes::between(&table, &fresh.whole()).count(), 0);
        }
    }
}

#[test]
fn rules_do_not_grow_with_services() {
    let chains = |services: u16| {
        let serving = [EndpointState::IN_CLUSTER_SET.bits(); 3];
        let route = Some(route(&serving, [0, 2, 2], 0, Algorithm::RANDOM));
        let routes: Vec<_> = (1..=services)
            .map(|port| (socket([10, 96, 0, 1], port), route.clone()))
            .collect();
        let mut layout = Layout::default();
        layout.replace(&routes, node());
        layout.whole().chains
    };
    assert_eq!(chains(1), chains(500));
}

#[test]
fn one_backend_less_of_hundreds_changes_few_elements() {
    let mut states = [EndpointState::IN_CLUSTER_SET.bits(); 250];
    let change = |states: &[u8]| {
        let route = route(states, [0; 3], 0, Algorithm::MAGLEV);
        [(socket([10, 96, 0, 1], 80), Some(route))]
    };
    let mut layout = Layout::default();
    layout.replace(&change(&states), node());
    layout.whole();
    states[0] = 0;
    let [before, after] = layout.change(&change(&states), node());
    let count = Changes::between(&before, &after).count();
    assert!((1..100).contains(&count), "{count} objects");
    let laid_out = Changes::between(&Contents::default(), &after).count();
    assert!(laid_out < 50, "{laid_out} objects");
}

#[test]
fn failover_puts_no_rule_in_the_way_of_other_services() {
    let table = |fails_over| {
        let serving = [EndpointState::IN_CLUSTER_SET.bits(); 3];
        let [plain, mut other] = [(); 2].map(|()| route(&serving, [0; 3], 0, Algorithm::RANDOM));
        Arc::get_mut(&mut other.port).unwrap().fails_over = fails_over;
        let routes = [(80, plain), (81, other)];
        let mut layout = Layout::default();
        layout.replace(
            &routes.map(|(port, it)| (socket([10, 96, 0, 1], port), Some(it))),
            node(),
        );
        layout.whole().chains
    };
    let (without, mut with) = (table(false), table(true));
    for (name, chain) in without {
        let other = with.remove(&name).unwrap();
        // There, a test of the mark takes the place of its clearing.
        let same_from = usize::from(name == "translated");
        assert_eq!(other.rules[same_from..], chain.rules[same_from..], "{name}");
    }
    assert!(!with.is_empty() && with.values().all(|it| it.base.is_none()));
}

#[test]
fn port_that_the_kernel_refuses_holds_up_no_other() {
    // SAFETY: It takes no address, and moves only this test's thread.
    let outcome = unsafe { nix::libc::unshare(nix::libc::CLONE_NEWNET) };
    assert_eq!(outcome, 0, "a network namespace takes root");
    let change = |id: u8, backends: usize, is_bad: bool| {
        let states = vec![EndpointState::IN_CLUSTER_SET.bits(); backends];
        let mut route = route(&states, [0; 3], 0, Algorithm::RANDOM);
        route.frontend.service.id = id.into();
        // No IPv4 map takes an IPv6 backend.
        for (backend, _) in Arc::get_mut(&mut route.port)
            .unwrap()
            .endpoints
            .iter_mut()
            .filter(|_| is_bad)
        {
            backend.address = IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, 1]).into();
        }
        (socket([10, 96, 0, id], 80), Some(route))
    };
    let mut nat = Nat::open().unwrap();
    let mut check = |given: &[RouteChange], expected: &[RouteChange], refused: &[u8]| {
        nat.update(given, node()).unwrap();
        let found = nat.take_refused().into_iter().map(|it| it.0);
        assert!(found.eq(refused.iter().map(|&id| socket([10, 96, 0, id], 80))));
        let mut layout = Layout::default();
        layout.replace(expected, node());
        let table = read(&mut nat.table).unwrap().unwrap();
        assert_eq!(Changes::between(&table, &layout.whole()).count(), 0);
    };
    let good = |id, backends| change(id, backends, false);
    check(
        &[good(1, 1), change(2, 1, true), good(3, 1)],
        &[good(1, 1), good(3, 1)],
        &[2],
    );
    check(
        &[change(1, 2, true), good(3, 2)],
        &[good(1, 1), good(3, 2)],
        &[1],
    );
    let all = [good(1, 3), good(2, 3), good(3, 3)];
    check(&all, &all, &[]);
}
