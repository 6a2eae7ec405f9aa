//! What an operator sees of the maps, and what `sluice cleanup` leaves.

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Protocol, Proxy, Scenario, Shape, TARGET_PORT, UPLINK, eventually};
use serde_json::{Value, json};

use super::commands::explain::await_surveyed;
use crate::support::survey::all_reach;

pub fn scenarios() -> Vec<Scenario> {
    fn once(shape: Shape) -> bool {
        shape.proxy == Proxy::SLUICE_XDP
    }
    let scenarios = [
        Scenario::new(commands_show_the_maps_with_no_agent),
        Scenario::new(bpftool_prints_named_fields).in_one_family(),
        Scenario::new(xdp_carries_transit_traffic),
        Scenario::new(device_that_refuses_xdp_stays_on_tc)
            .in_one_family()
            .spoils_cluster(),
        Scenario::new(cleanup_is_refused_while_an_agent_runs).in_one_family(),
        Scenario::new(clsact_serves_and_cleanup_removes_it)
            .in_one_family()
            .spoils_cluster(),
    ];
    scenarios
        .map(|scenario| scenario.on_manifests().only(once))
        .into()
}

fn equal(found: &Value, expected: &Value) -> Result<()> {
    ensure!(found == expected, "{found:#}, instead of {expected:#}");
    Ok(())
}

fn commands_show_the_maps_with_no_agent(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    await_surveyed(lab, [&client, &backend], web.cluster_ip())?;
    let (vip, mut connection) = (web.cluster_ip(), client.connect(web.cluster_ip())?);
    connection.ask()?.answer()?;
    equal(&node.sluice_json("status")?["agentRunning"], &json!(true))?;
    node.agent.kill()?;

    equal(&node.sluice_json("status")?["agentRunning"], &json!(false))?;
    equal(
        &node.sluice_json("services --service default/web --protocol udp")?,
        &json!([{
            "service": "default/web", "portName": "udp", "kind": "ClusterIP", "address": vip.ip(), "port": 80,
            "protocol": "UDP", "trafficPolicy": "Cluster", "affinitySeconds": null, "backends": 1,
            "algorithm": "random", "forwarding": "nat",
        }]),
    )?;
    equal(
        &node.sluice_json("backends --service web --protocol tcp")?,
        &json!([{
            "service": "default/web", "portName": "tcp", "address": backend.address(lab.family), "port": TARGET_PORT,
            "protocol": "TCP", "local": true, "conditions": ["ready", "serving"], "eligibleFor": ["Cluster"],
            "flows": 1, "weight": 100, "passedOver": null,
        }]),
    )?;
    let (flows, source) = (
        node.sluice_json(&format!("flows --address {}", vip.ip()))?,
        connection.local_address()?,
    );
    equal(
        &flows,
        &json!([{
            "service": "default/web", "portName": "tcp", "protocol": "TCP", "client": source, "frontend": vip,
            "backend": backend.endpoint(lab.family), "source": source, "state": "open", "path": "shortcut",
            "idleSeconds": flows[0]["idleSeconds"].as_u64().context("no idle time")?,
        }]),
    )?;
    equal(&node.sluice_json("services --namespace other")?, &json!([]))?;

    let table = node.sluice("services --service web --protocol tcp")?;
    let cells: Vec<_> = table
        .lines()
        .skip(1)
        .flat_map(str::split_whitespace)
        .collect();
    equal(
        &json!(cells),
        &json!([
            "default/web:tcp",
            "ClusterIP",
            vip,
            "TCP",
            "Cluster",
            "-",
            "random",
            "nat",
            "1"
        ]),
    )
}

fn bpftool_prints_named_fields(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let client = lab.add_pod("client", 0)?;
    let mut connection = client.connect(web.cluster_ip())?;
    eventually("the fast path has an entry", || {
        (0..50).try_for_each(|_| connection.ask()?.answer().map(drop))?;
        let dump = lab
            .node(0)
            .run("bpftool map dump pinned /sys/fs/bpf/sluice/maps/fast")?;
        ensure!(dump.contains(r#""destination_port": 8080,"#), "{dump}");
        Ok(())
    })?;
    for (map, field) in [
        ("frontends", r#""port": 80,"#),
        ("frontends", r#""kind": 0,"#),
        ("services", r#""cluster_set": 1,"#),
        ("services", r#""algorithm": 0"#),
        ("settings", r#""fast_path": "#),
        ("service_names", r#""namespace""#),
        ("backends", r#""port": 8080,"#),
    ] {
        let dump = lab.node(0).run(&format!(
            "bpftool map dump pinned /sys/fs/bpf/sluice/maps/{map}"
        ))?;
        ensure!(dump.contains(field), "{map} has no {field}: {dump}");
        ensure!(!dump.contains("__0"), "{map} has a nameless field: {dump}");
    }
    Ok(())
}

fn xdp_carries_transit_traffic(lab: &Lab) -> Result<()> {
    let web = lab.publish(
        lab.service("web")
            .exposed()
            .backends(&[&lab.outside_server]),
    )?;
    let mut connection = lab.outside_client.connect(web.at(Frontend::NodePort(0)))?;
    eventually("XDP carries the connection", || {
        let before = lab.node(0).counter("shortcut_xdp")?;
        for _ in 0..100 {
            connection.ask()?.answered_by(&lab.outside_server)?;
        }
        let carried = lab.node(0).counter("shortcut_xdp")? - before;
        ensure!(carried >= 150, "XDP carried {carried} of 200 packets");
        Ok(())
    })
}

fn device(lab: &Lab, name: &str) -> Result<Value> {
    let status = lab.node(0).sluice_json("status")?;
    let mut devices = status["devices"].as_array().into_iter().flatten();
    devices
        .find(|device| device["name"] == name)
        .cloned()
        .with_context(|| format!("no {name} in {status:#}"))
}

fn device_that_refuses_xdp_stays_on_tc(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    node.agent.stop()?;
    node.ip(&format!(
        "link add overlay type vxlan id 9 dev {UPLINK} dstport 4789"
    ))?;
    node.ip("link add jumbo mtu 9000 type vxlan id 10 dstport 4789")?;
    node.agent.start_with(&["--xdp=overlay", "--xdp=jumbo"])?;

    let (refused, accepted) = (device(lab, "overlay")?, device(lab, UPLINK)?);
    equal(
        &refused["problem"],
        &json!("no XDP, so it stays on TC: its driver has no native XDP"),
    )?;
    equal(
        &device(lab, "jumbo")?["problem"],
        &json!("no XDP, so it stays on TC: with jumbo frames: its driver has no native XDP"),
    )?;
    equal(&accepted["hooks"], &json!([refused["hooks"][0], "xdp"]))
}

fn cleanup_is_refused_while_an_agent_runs(lab: &Lab) -> Result<()> {
    let error = lab.node(0).sluice("cleanup").err().context("it ran")?;
    ensure!(
        format!("{error:#}").contains("agent is running"),
        "{error:#}"
    );
    lab.settle()
}

fn clsact_serves_and_cleanup_removes_it(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let filters = || {
        Ok::<_, anyhow::Error>(
            node.run(&format!("tc filter show dev {UPLINK} ingress"))?
                .matches("name sluice")
                .count(),
        )
    };
    node.agent.stop()?;
    node.sluice("cleanup")?;
    pod.glance(Protocol::Udp, web.cluster_ip())?
        .is(&lab::Outcome::TimedOut)?;

    node.ip("link add shaped type veth peer name shaped-peer")?;
    node.run("tc qdisc add dev shaped ingress")?;
    for _ in 0..2 {
        node.agent.start_with(&["--prefer-clsact"])?;
        let problem = "attaching to egress: it has an `ingress` qdisc, which excludes `clsact`";
        equal(&device(lab, "shaped")?["problem"], &json!(problem))?;
        all_reach(lab, &[&pod, node, &lab.outside_client], &web, &backend)?;
        ensure!(filters()? == 1, "{} filters", filters()?);
        node.agent.kill()?;
    }
    for _ in 0..2 {
        node.sluice("cleanup")?;
    }
    ensure!(
        filters()? == 0 && !node.run("ls /sys/fs/bpf")?.contains("sluice"),
        "something is left"
    );
    Ok(())
}
