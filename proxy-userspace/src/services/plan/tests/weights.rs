//! What `sluice/weight` does to the sets.

use super::*;

/// A ready endpoint with this weight, and one that terminates and has none.
fn planned(weight: &str) -> ServicePlan {
    let annotated = format!("a, annotations: {{sluice/weight: '{weight}'}}");
    let leaving = "{addresses: [10.244.0.2], conditions: {ready: false, terminating: true}}";
    let manifests = [
        web("ports: [{port: 80}]"),
        slice(&annotated, "{port: 80}", "{addresses: [10.244.0.1]}"),
        slice("b", "{port: 80}", leaving),
    ];
    Setup::default().plan(&manifests.concat())
}

fn first(plan: &ServicePlan) -> EndpointStatus {
    *plan.ports[0].endpoints.values().next().unwrap()
}

#[test]
fn weight_0_keeps_its_flows_and_leaves_new_ones_to_whoever_serves() {
    let plan = planned("0");
    assert_eq!(plan.sets(EndpointState::IN_CLUSTER_SET), ["10.244.0.2:80"]);
    assert!(first(&plan).keeps_flows());
}

#[test]
fn a_bad_weight_is_named_and_the_default_applies() {
    let plan = planned("65535");
    assert_eq!((first(&plan).weight, plan.refusals), (65535, vec![]));
    for bad in ["65536", "-1", "5%", "0.5", "", " 5"] {
        let plan = planned(bad);
        assert_eq!(first(&plan).weight, 100);
        let expected = format!("sluice/weight: {bad:?} on EndpointSlice \"a\" is not a whole");
        assert!(plan.refusals[0].to_string().contains(&expected), "{bad}");
    }
}
