//! The metrics port: kube-proxy's dashboards go on working, and Sluice's own figures are true.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Outcome, Protocol, Scenario};
use serde_json::{Value, json};

use crate::support::operator::{
    METRICS_PORT, await_idle, await_metric, metric, once, once_and_kube_proxy, scrape,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(dashboards_find_their_series)
            .only(once_and_kube_proxy)
            .in_one_family(),
        Scenario::new(only_what_changed_is_written)
            .only(once)
            .in_one_family(),
        Scenario::new(own_metrics_are_true_and_well_formed)
            .on_manifests()
            .only(once)
            .in_one_family(),
    ]
}

fn dashboards_find_their_series(lab: &Lab) -> Result<()> {
    const SERIES: &str = r#"
        kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv4",le="0.001"}
        kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv6",le="16.384"}
        kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}
        kubeproxy_sync_partial_proxy_rules_duration_seconds_count{ip_family="IPv4"}
        kubeproxy_network_programming_duration_seconds_bucket{ip_family="IPv4",le="0.25"}
        kubeproxy_network_programming_duration_seconds_bucket{ip_family="IPv4",le="115"}
        kubeproxy_network_programming_duration_seconds_bucket{ip_family="IPv4",le="300"}
        kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}
        kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{ip_family="IPv4"}
        kubeproxy_sync_proxy_rules_service_changes_total
        kubeproxy_sync_proxy_rules_service_changes_pending
        kubeproxy_sync_proxy_rules_endpoint_changes_total
        kubeproxy_sync_proxy_rules_endpoint_changes_pending
        kubeproxy_proxy_healthz_total{code="200"}
        kubeproxy_proxy_livez_total{code="200"}
        rest_client_requests_total{code="200",host="192.0.2.1:6443",method="GET"}
        rest_client_request_duration_seconds_count{host="192.0.2.1:6443",verb="GET"}
        process_resident_memory_bytes
        process_cpu_seconds_total"#;

    let agent = &lab.node(0).agent;
    let far = lab.add_pod("far", 1)?;
    let web = lab.service("web").backends(&[&far]);
    let (mut object, mut slice) = (web.object(), web.slice(lab.family));
    object["spec"]["internalTrafficPolicy"] = "Local".into();
    let now = lab.node(0).run("date --utc +%FT%T.%NZ")?;
    slice["metadata"]["annotations"] =
        json!({ "endpoints.kubernetes.io/last-change-trigger-time": now.trim() });
    lab.apply_object(&object)?;
    lab.apply_object(&slice)?;
    lab.settle()?;
    agent.get(10256, "/livez")?;

    let no_local = "kubeproxy_sync_proxy_rules_no_local_endpoints_total";
    await_metric(
        lab,
        &format!(r#"{no_local}{{ip_family="IPv4",traffic_policy="internal"}}"#),
        2.0,
    )?;
    await_metric(
        lab,
        &format!(r#"{no_local}{{ip_family="IPv4",traffic_policy="external"}}"#),
        0.0,
    )?;
    await_metric(
        lab,
        r#"kubeproxy_network_programming_duration_seconds_count{ip_family="IPv4"}"#,
        1.0,
    )?;
    let text = scrape(lab)?;
    let present: BTreeSet<_> = text.split_whitespace().collect();
    let missing: Vec<_> = SERIES
        .split_whitespace()
        .filter(|series| !present.contains(series))
        .collect();
    ensure!(missing.is_empty(), "missing: {missing:#?}");

    let config: Value = serde_json::from_str(&agent.get(METRICS_PORT, "/configz")?.1)?;
    let (_, mode) = agent.get(METRICS_PORT, "/proxyMode")?;
    ensure!(["iptables", "nftables"].contains(&&*mode), "{mode:?}");
    let config = &config["kubeproxy.config.k8s.io"];
    // kube-proxy 1.34 gives its internal form, whose names have capitals.
    ensure!(config["mode"] == mode || config["Mode"] == mode, "{config}");
    ensure!(agent.get(METRICS_PORT, "/healthz")? == (200, "ok".into()));
    Ok(())
}

fn only_what_changed_is_written(lab: &Lab) -> Result<()> {
    const SYNCS: &str = r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;

    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    for n in 0..20 {
        lab.apply(&lab.service(&format!("bystander-{n}")).backends(&[&old]))?;
    }
    let web = lab.publish(lab.service("web").backends(&[&old]))?;
    await_idle(lab)?;
    let (entries, syncs) = (metric(lab, "sluice_sync_entries")?, metric(lab, SYNCS)?);

    let mut node = lab.node(0).object();
    for n in 0..20 {
        node["metadata"]["labels"] = json!({ "burst": n.to_string() });
        lab.apply_object(&node)?;
    }
    lab.apply_object(&web.backends(&[&old, &new]).slice(lab.family))?;

    // For each of two ports: a slot, an endpoint and a target, and the count of slots.
    await_metric(lab, "sluice_sync_entries", entries + 6.0)?;
    await_metric(lab, "sluice_sync_written_entries", 8.0)?;
    await_metric(lab, SYNCS, syncs + 1.0)
}

fn own_metrics_are_true_and_well_formed(lab: &Lab) -> Result<()> {
    const REFUSED: &str = r#"sluice_drops_total{reason="no_endpoints"}"#;

    let client = lab.add_pod("client", 0)?;
    let empty = lab.publish(lab.service("empty"))?;
    let before = metric(lab, REFUSED)?;
    for _ in 0..3 {
        client
            .dial(Protocol::Udp, empty.cluster_ip())?
            .is(&Outcome::Refused)?;
    }
    await_metric(lab, REFUSED, before + 3.0)?;

    let status = lab.node(0).sluice_json("status")?;
    let maps = status["maps"].as_array().context("no maps")?;
    let frontends = maps
        .iter()
        .find(|map| map["name"] == "frontends")
        .context("no frontends")?;
    for field in ["entries", "capacity"] {
        let series = format!(r#"sluice_map_{field}{{map="frontends"}}"#);
        await_metric(lab, &series, frontends[field].as_f64().context(field)?)?;
    }

    // One of kube-proxy's names breaks the rules: a gauge that ends in `_total`.
    let text = scrape(lab)?;
    let lines = text.split_inclusive('\n');
    let text: String = lines
        .filter(|line| !line.contains("no_local_endpoints_total"))
        .collect();
    let checked = client.output(Command::new("promtool").args(["check", "metrics"]), &text);
    checked
        .map(drop)
        .context("promtool, which `cargo xtask test` installs")
}
