//! The first lists come in protobuf, and changes in JSON.

use anyhow::Result;
use lab::{Lab, Scenario};
use serde_json::json;

use crate::support::{
    contents::equal_a_fresh_starts,
    operator::{await_status, on_node},
};

const CHECK_PORT: u16 = 32_001;

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::new(a_list_says_what_the_watch_has_said)]
}

/// Every field that the agent reads has a value here that shows in the maps.
fn a_list_says_what_the_watch_has_said(lab: &Lab) -> Result<()> {
    let (node, near, far) = (lab.node(0), lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let mut zoned = node.object();
    zoned["metadata"]["labels"]["topology.kubernetes.io/zone"] = "here".into();
    lab.apply_object(&zoned)?;
    let service = |name| lab.service(name).backends(&[&near, &far]);
    for service in [
        (service("open").exposed().dual_stack())
            .annotated("sluice/algorithm", "maglev")
            .with(
                "loadBalancerSourceRanges",
                json!(["192.0.2.0/24", "198.51.100.0/25"]),
            ),
        (service("local").exposed())
            .with("externalTrafficPolicy", "Local")
            .with("healthCheckNodePort", CHECK_PORT),
        (service("sticky").with("sessionAffinity", "ClientIP"))
            .with(
                "sessionAffinityConfig",
                json!({ "clientIP": { "timeoutSeconds": 300 } }),
            )
            .with("internalTrafficPolicy", "Local"),
        service("proxied").balanced_by(json!({ "ip": "192.0.2.7", "ipMode": "Proxy" })),
        service("leaving").terminating(true),
        service("gone").terminating(false),
    ] {
        lab.apply(&service)?;
    }
    for (name, kind, ours) in [
        ("by-zone", "forZones", "here"),
        ("by-node", "forNodes", node.name()),
    ] {
        let hinted = service(name);
        let mut slice = hinted.slice(lab.family);
        for (n, name) in [ours, "elsewhere"].into_iter().enumerate() {
            slice["endpoints"][n]["hints"] = json!({ kind: [{ "name": name }] });
        }
        lab.apply_object(&hinted.object())?;
        lab.apply_object(&slice)?;
    }
    lab.settle()?;
    equal_a_fresh_starts(lab)?;
    await_status(lab, on_node(lab, CHECK_PORT), "/", 200)?;
    lab.apply_object(&node.object())
}
