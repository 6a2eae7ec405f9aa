//! Which endpoints are in which set.

use super::*;

const UNREADY: &str = "conditions: {ready: false, serving: false}";
const DRAINING: &str = "conditions: {ready: false, terminating: true}";
const GONE: &str = "conditions: {ready: false, serving: false, terminating: true}";

/// The cluster set and the local set, as letters: `a` is the first of `endpoints`.
fn sets(endpoints: &[&str]) -> [String; 2] {
    let entries = (b'a'..).zip(endpoints);
    let entries = entries.map(|(n, fields)| format!("{{addresses: [10.244.0.{n}], {fields}}}"));
    let manifests = web("internalTrafficPolicy: Local, ports: [{port: 80}]")
        + &slice(
            "one",
            "{port: 8080}",
            &entries.collect::<Vec<_>>().join(", "),
        );
    let plan = Setup::default().plan(&manifests);
    let letter = |socket: L4Addr| match socket.address.ip() {
        IpAddr::V4(ip) => char::from(ip.octets()[3]),
        IpAddr::V6(ip) => panic!("{ip} is of the other family"),
    };
    [EndpointState::IN_CLUSTER_SET, EndpointState::IN_LOCAL_SET]
        .map(|which| plan.ports[0].set(which).map(letter).collect())
}

fn here(fields: &str) -> String {
    format!("nodeName: here, {fields}")
}

#[test]
fn endpoint_is_ready_and_remote_unless_it_says_otherwise() {
    assert_eq!(
        sets(&["", &here(""), "nodeName: there", UNREADY]),
        ["abc", "b"]
    );
}

#[test]
fn terminating_endpoints_serve_only_when_none_is_ready() {
    assert_eq!(sets(&[DRAINING, "", GONE]), ["b", ""]);
    assert_eq!(sets(&[DRAINING, UNREADY, GONE]), ["a", ""]);
    assert_eq!(sets(&["conditions: {ready: false}", GONE]), ["", ""]);
}

#[test]
fn local_set_falls_back_on_its_own() {
    assert_eq!(sets(&[&here(DRAINING), ""]), ["b", "a"]);
    assert_eq!(sets(&[&here(DRAINING), &here("")]), ["b", "b"]);
}

const EAST: &str = "hints: {forZones: [{name: east}]}";
const WEST: &str = "hints: {forZones: [{name: west}]}";

#[test]
fn zone_hints_bind_if_all_ready_endpoints_have_them_and_one_is_ours() {
    assert_eq!(sets(&[EAST, WEST, UNREADY]), ["a", ""]);
    assert_eq!(sets(&[EAST, WEST, ""]), ["abc", ""]);
    assert_eq!(
        sets(&[WEST, WEST, &format!("{EAST}, {UNREADY}")]),
        ["ab", ""]
    );
}

#[test]
fn node_hints_come_before_zone_hints() {
    let hints = |node, zone| {
        format!("hints: {{forNodes: [{{name: {node}}}], forZones: [{{name: {zone}}}]}}")
    };
    assert_eq!(
        sets(&[&hints("here", "west"), &hints("there", "east")]),
        ["a", ""]
    );
    assert_eq!(
        sets(&[&hints("there", "west"), &hints("there", "east")]),
        ["b", ""]
    );
    assert_eq!(sets(&[&hints("here", "west"), EAST]), ["b", ""]);
}

#[test]
fn hints_bind_neither_the_local_set_nor_terminating_endpoints() {
    assert_eq!(sets(&[EAST, &here(WEST)]), ["a", "b"]);
    let draining = |hints| format!("{hints}, {DRAINING}");
    assert_eq!(sets(&[&draining(EAST), &draining(WEST)]), ["ab", ""]);
}

#[test]
fn ports_join_on_name_and_protocol_and_take_each_slices_number() {
    let manifests = [
        web("ports: [{name: http, port: 80}, {name: dns, port: 53, protocol: UDP}]"),
        slice(
            "old",
            "{name: http, port: 8080}, {name: dns, port: 53}",
            "{addresses: [10.244.0.1]}",
        ),
        slice(
            "new",
            "{name: http, port: 9090}, {name: dns, port: 5353, protocol: UDP}",
            "{addresses: [10.244.0.2, 10.244.0.3]}",
        ),
    ];
    let plan = Setup::default().plan(&manifests.concat());
    assert_eq!(
        plan.sets(EndpointState::IN_CLUSTER_SET),
        ["10.244.0.1:8080 10.244.0.2:9090", "10.244.0.2:5353"]
    );
}

#[test]
fn of_two_copies_the_one_that_stays_counts() {
    for names in [["one", "two"], ["two", "one"]] {
        let manifests = [
            web("ports: [{port: 80}]"),
            slice(
                names[0],
                "{port: 80}",
                &format!("{{addresses: [10.244.0.1], {GONE}}}"),
            ),
            slice(names[1], "{port: 80}", "{addresses: [10.244.0.1]}"),
        ];
        let plan = Setup::default().plan(&manifests.concat());
        assert_eq!(plan.sets(EndpointState::IN_CLUSTER_SET), ["10.244.0.1:80"]);
    }
}

/// A fast path to any other backend would skip a masquerade of the CNI's.
#[test]
fn only_backends_known_to_be_pods_are_on_the_pod_network() {
    let endpoints = ["10.244.1.1", "10.244.2.1", "172.18.0.11"];
    let endpoints = endpoints.map(|ip| format!("{{addresses: [{ip}], nodeName: some}}"));
    let manifests = web("ports: [{port: 80}]") + &slice("one", "{port: 80}", &endpoints.join(", "));
    let on_it = |setup: Setup| setup.plan(&manifests).sets(EndpointState::ON_POD_NETWORK);
    assert_eq!(on_it(Setup::default()), ["10.244.1.1:80 10.244.2.1:80"]);
    assert_eq!(
        on_it(Setup::with(|rules| rules.cluster_cidrs.clear())),
        ["10.244.1.1:80"]
    );
}
