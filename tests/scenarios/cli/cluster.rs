//! `kubectl sluice`, through the real kubectl and API server, to the lab's real agents.

mod fleet;
mod kubelet;

use std::{
    fs,
    os::unix::fs::PermissionsExt as _,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{Lab, Scenario, Shape, TARGET_PORT, eventually, output_of, within};
use serde_json::{Value, json};

use self::{
    fleet::Fleet,
    kubelet::{ECHO, SILENT},
};
use crate::support::{kernel::becomes, operator::restart_with, relay::Relay};

pub fn scenarios() -> Vec<Scenario> {
    [
        Scenario::new(the_plugin_shows_every_node),
        Scenario::new(the_plugin_names_an_agent_that_has_lost_its_watch),
        Scenario::new(the_plugin_names_the_nodes_that_disagree),
        Scenario::new(the_plugins_bundle_has_no_credentials),
        Scenario::new(the_plugin_says_why_it_cannot_ask),
        Scenario::new(the_plugin_asks_200_nodes).long(),
    ]
    .map(|scenario| scenario.only(Shape::is_default).in_one_family())
    .into()
}

/// No answer that does come is taken for silence, however loaded the machine.
const PATIENT: &str = "--timeout=120";

fn has_all(text: &str, parts: &[&str]) -> Result<()> {
    for part in parts {
        ensure!(text.contains(part), "{part:?} is not in:\n{text}");
    }
    Ok(())
}

fn the_plugin_shows_every_node(lab: &Lab) -> Result<()> {
    let fleet = Fleet::new(lab)?;
    fleet.add_agent("a", 0)?;
    fleet.add_agent("b", 1)?;
    // A rollout is stuck there, and the old pod serves.
    fleet.add_pod("sluice-b-new", "b", Some("ErrImagePull"))?;
    await_no_drift(lab)?;
    let report = fleet.json(&format!("status {PATIENT}"), 0)?;
    let version = lab.node(0).sluice_json("status")?["version"].take();
    for (index, name) in ["a", "b"].into_iter().enumerate() {
        let row = &report["nodes"][index];
        ensure!(
            row["node"] == name && row["pod"] == format!("sluice-{name}"),
            "{row}"
        );
        ensure!(version.is_string() && row["version"] == version, "{row}");
        ensure!(
            row["lastSyncAgeSeconds"].is_u64() && row["drift"] == 0,
            "{row}"
        );
        ensure!(
            row["fastPath"] == lab.node(index).sluice_json("status")?["fastPath"],
            "{row}"
        );
    }
    ensure!(
        report["nodesWithoutAgent"] == json!(["node-0", "node-1"]),
        "{report}"
    );

    lab.node(1).agent.stop()?;
    lab.apply(&lab.service("unheard-of"))?;
    fleet.add_node("c", 0)?;
    fleet.add_pod("sluice-c", "c", Some("CrashLoopBackOff"))?;
    let policy = "src 198.18.0.0/24 dst 198.18.1.0/24 dir out";
    lab.node(0).ip(&format!("xfrm policy add {policy}"))?;
    let blocked = await_obstacles(lab, true).and_then(|()| await_service(lab, "unheard-of"));
    let table = blocked.and_then(|()| fleet.kubectl(&format!("status {PATIENT}"), 1));
    lab.node(0).ip(&format!("xfrm policy delete {policy}"))?;
    let table = table?;
    let row = |name: &str| {
        table
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap_or_default()
    };
    has_all(row("a "), &["ago", "IPsec"])?;
    has_all(row("b "), &["the agent is not running"])?;
    let drift = row("b ")
        .split(" ago")
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next());
    ensure!(
        drift.and_then(|it| it.parse::<u32>().ok()) > Some(0),
        "{table}"
    );
    has_all(
        row("c "),
        &["pod sluice-c is not running: CrashLoopBackOff"],
    )?;
    has_all(
        &table,
        &[
            "1 of 3",
            "Not well:  b\n",
            "No answer: c\n",
            "No agent:  node-0, node-1",
        ],
    )?;
    await_obstacles(lab, false)
}

/// Such an agent still syncs, and shows no drift until something changes.
fn the_plugin_names_an_agent_that_has_lost_its_watch(lab: &Lab) -> Result<()> {
    let (fleet, relay) = (Fleet::new(lab)?, Relay::start()?);
    restart_with(lab, &json!({}), &[&relay.flag()])?;
    fleet.add_agent("a", 0)?;
    let status = format!("status --no-verify {PATIENT}");
    let is_failing = || Ok(lab.node(0).sluice_json("status")?["watchFailing"].take());
    fleet.kubectl(&status, 0)?;

    relay.refuse();
    within(Duration::from_secs(30), "status tells", || {
        has_all(&lab.node(0).sluice("status")?, &["a watch is failing"])
    })?;
    let table = fleet.kubectl(&status, 1)?;
    has_all(&table, &["cannot watch the API server", "Not well:  a\n"])?;

    relay.recover();
    becomes("watchFailing", &json!(false), is_failing)?;
    fleet.kubectl(&status, 0)?;
    // The relay ends with this scenario.
    lab.node(0).agent.stop().map(drop)
}

fn await_obstacles(lab: &Lab, are_there: bool) -> Result<()> {
    eventually("the agent has seen the IPsec policies change", || {
        let status = lab.node(0).sluice_json("status")?;
        ensure!(status["obstacles"].to_string().contains("IPsec") == are_there);
        Ok(())
    })
}

fn await_no_drift(lab: &Lab) -> Result<()> {
    lab.settle()?;
    let verify =
        |node: &lab::Node| eventually("the node has caught up", || node.sluice("verify").map(drop));
    lab.nodes.iter().try_for_each(verify)
}

/// [`Lab::settle`] would wait for the stopped agent too.
fn await_service(lab: &Lab, name: &str) -> Result<()> {
    eventually("the first node has caught up", || {
        has_all(&lab.node(0).sluice("services")?, &[name])?;
        lab.node(0).sluice("verify").map(drop)
    })
}

fn the_plugin_names_the_nodes_that_disagree(lab: &Lab) -> Result<()> {
    let fleet = Fleet::new(lab)?;
    for (name, host) in [("a", 0), ("b", 1), ("c", 1)] {
        fleet.add_agent(name, host)?;
    }
    let (old, new) = (lab.add_pod("old", 0)?, lab.add_pod("new", 1)?);
    // What each node may use differs under this policy, and is no disagreement.
    let web = lab.service("web").with("internalTrafficPolicy", "Local");
    let web = lab.publish(web.backends(&[&old]))?;
    let endpoint =
        |pod: &lab::Pod| format!("endpoint {}:{TARGET_PORT}/TCP", pod.address(lab.family));
    let agreed = fleet.kubectl(&format!("service default/web:80 {PATIENT}"), 0)?;
    let frontend = web.cluster_ip().to_string();
    has_all(
        &agreed,
        &[
            "default/web on a, b, c, as the API server has it",
            &frontend,
            &endpoint(&old),
        ],
    )?;

    // The stale nodes are the majority.
    lab.node(1).agent.stop()?;
    lab.apply(&web.clone().backends(&[&new]))?;
    await_service(lab, "web")?;
    let split = fleet.kubectl(&format!("service web -n default {PATIENT}"), 1)?;
    has_all(
        &split,
        &[
            "default/web on a, as the API server has it",
            "Different on b, c, not as the API server has it",
            &format!("lacks {}", endpoint(&new)),
            &format!("has   {}", endpoint(&old)),
        ],
    )?;

    // Nodes that agree with each other may all be wrong.
    let report = fleet.json(&format!("service web --selector=fleet=1 {PATIENT}"), 1)?;
    let group = &report["groups"][0];
    ensure!(
        group["nodes"] == json!(["b", "c"]) && group["drift"][0].is_object(),
        "{report}"
    );
    let unknown = fleet.kubectl(&format!("service nothing --node=a {PATIENT}"), 2)?;
    has_all(&unknown, &["no node has default/nothing"])
}

fn the_plugins_bundle_has_no_credentials(lab: &Lab) -> Result<()> {
    let fleet = Fleet::new(lab)?;
    fleet.add_agent("a", 0)?;
    fleet.add_node("b", 1)?;
    fleet.add_pod("sluice-b", "b", Some("CrashLoopBackOff"))?;
    fleet.create(
        "events",
        &json!({
            "metadata": { "name": "sluice" },
            "involvedObject": { "namespace": "kube-system" },
            "reportingComponent": "sluice",
            "reason": "AddressRefused",
        }),
    )?;
    lab.publish(lab.service("web"))?;
    await_no_drift(lab)?;
    let command = format!("bundle out.tar --with-services {PATIENT}");
    has_all(
        &fleet.kubectl(&command, 1)?,
        &["Wrote out.tar.", "1 of its files"],
    )?;
    let path = fleet.folder.join("out.tar");
    ensure!(fs::metadata(&path)?.permissions().mode() & 0o777 == 0o600);
    let whole = String::from_utf8(fs::read(&path)?)?;
    ensure!(!whole.contains("hunter2"), "the bundle has a credential");

    let unpack = ["--extract", "--strip-components=1", "--file=out.tar"];
    output_of(
        Command::new("tar").args(unpack).current_dir(&fleet.folder),
        "",
    )?;
    for (file, part) in [
        ("about.json", "node-0"),
        ("events.json", "AddressRefused"),
        (
            "missing.txt",
            "nodes/b/status.json: pod sluice-b is not running",
        ),
        ("nodes/a/node.json", "InternalIP"),
        ("nodes/a/pods.json", "--master=https://REDACTED@api"),
        ("nodes/a/pods.json", "clusterCIDR"),
        ("nodes/a/status.json", "\"agentRunning\": true"),
        ("nodes/a/verify.json", "[]"),
        ("nodes/a/preflight.json", "nftables"),
        ("nodes/a/services.json", "default/web"),
        ("nodes/a/backends.json", "address"),
        ("nodes/b/sluice-b.agent.log", "Bearer REDACTED"),
    ] {
        has_all(&fs::read_to_string(fleet.folder.join(file))?, &[part])?;
    }
    has_all(&fleet.kubectl(&command, 2)?, &["out.tar", "exists"])
}

fn the_plugin_says_why_it_cannot_ask(lab: &Lab) -> Result<()> {
    let fleet = Fleet::new(lab)?;
    fleet.add_agent(SILENT, 0)?;
    for (args, reason) in [
        (
            "status --agent-namespace=default",
            "no selected node has an agent's pod",
        ),
        ("status --node=nowhere", "there is no Node \"nowhere\""),
        ("status --selector=fleet=none", "no Node is selected"),
        ("status --context=other", "other"),
        ("status --kubeconfig=missing", "missing"),
        ("service ../web", "is not a name"),
    ] {
        has_all(&fleet.kubectl(&format!("{args} {PATIENT}"), 2)?, &[reason])?;
    }
    // On a loaded machine, the lists may miss so short a deadline too.
    let table = within(
        Duration::from_mins(1),
        "the nodes are listed in time",
        || fleet.kubectl("status --timeout=1", 1),
    )?;
    has_all(&table, &["no answer in 1s", "No answer: silent"])
}

fn the_plugin_asks_200_nodes(lab: &Lab) -> Result<()> {
    let fleet = Fleet::new(lab)?;
    (0..200).try_for_each(|index| fleet.add_agent(&format!("{ECHO}-{index:03}"), index % 2))?;
    let backend = lab.add_pod("backend", 1)?;
    lab.publish(lab.service("web").backends(&[&backend]))?;
    let timed = |args: &str, code| {
        let start = Instant::now();
        let report = fleet.json(args, code)?;
        println!("kubectl sluice {args}: {:.1?}", start.elapsed());
        anyhow::Ok(report)
    };
    let count = |list: &Value| list.as_array().map(Vec::len);
    for args in ["status --no-verify", "status"] {
        ensure!(count(&timed(&format!("{args} {PATIENT}"), 0)?["nodes"]) == Some(200));
    }
    let report = timed(&format!("service web {PATIENT}"), 0)?;
    ensure!(
        count(&report["groups"][0]["nodes"]) == Some(200),
        "{report}"
    );

    (0..20).try_for_each(|index| fleet.add_agent(&format!("a-{SILENT}-{index:02}"), 0))?;
    let report = timed("status --no-verify", 1)?;
    for row in report["nodes"].as_array().into_iter().flatten() {
        ensure!(
            row["answered"] != row["node"].to_string().contains(SILENT),
            "{row}"
        );
    }
    ensure!(count(&report["nodes"]) == Some(220));
    Ok(())
}
