//! What the commands say of an agent, or of its input, that is not well.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::{Result, ensure};
use lab::{Lab, Outcome, Protocol, Scenario, Shape, eventually, scratch};
use serde_json::{Value, json};

use super::preflight::finds;
use crate::support::{
    operator::config_with,
    shell::{Running, has, run},
};

pub fn scenarios() -> Vec<Scenario> {
    let once = [
        Scenario::new(bare_verify_takes_the_agents_flags_and_names_a_bad_file).on_manifests(),
        Scenario::new(status_and_preflight_tell_of_an_agent_that_cannot_list),
    ]
    .map(|it| it.only(Shape::is_default).in_one_family());
    let trace = Scenario::new(trace_tells_a_refusal_a_drop_and_silence_apart)
        .on_manifests()
        .only(|shape| shape.is_each_fast_path() && shape.keeps_netfilter())
        .everyday_on(Shape::is_default);
    [&once[..], &[trace]].concat()
}

fn bare_verify_takes_the_agents_flags_and_names_a_bad_file(lab: &Lab) -> Result<()> {
    let (agent, backend) = (&lab.node(0).agent, lab.add_pod("backend", 0)?);
    agent.stop()?;
    agent.start_with(&["--algorithm=round-robin"])?;
    lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    eventually("verify agrees", || run(lab, "sluice verify")?.exits(0))?;
    // One flag is enough to leave the agent's aside.
    let folder = lab.manifests()?;
    let line = format!("sluice verify --manifests={}", folder.display());
    run(lab, &line)?.exits(1)?.says("round-robin")?;

    let path = folder.join("broken.yaml");
    fs::write(&path, "kind: Service\nmetadata: {name: [\n")?;
    for line in [&line, "sluice verify"] {
        run(lab, line)?.exits(2)?.says("broken.yaml")?;
    }
    eventually("status has the error", || {
        run(lab, "sluice status")?.says("broken.yaml")
    })?;
    fs::remove_file(path)?;
    agent.stop()?;
    run(lab, "sluice verify")?.exits(0).map(drop)
}

fn status_and_preflight_tell_of_an_agent_that_cannot_list(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let mut kubeconfig: Value = fs::read_to_string(lab.kubeconfig()?)?.parse()?;
    kubeconfig["users"][0]["user"]["token"] = "expired".into();
    let path = scratch("on-call")?.join("kubeconfig");
    fs::write(&path, kubeconfig.to_string())?;
    let bad = config_with(lab, &json!({ "clientConnection": { "kubeconfig": path } }))?;

    node.agent.stop()?;
    let line = format!("sluice run {bad} --hostname-override={}", node.name());
    let agent = Running::start(lab, &format!("{line} 2>/dev/null"))?;
    let status = eventually("status has the error", || {
        let status = node.sluice_json("status")?;
        let error = status["lastError"].as_str().unwrap_or_default();
        ensure!(error.contains("Unauthorized"), "{status:#}");
        Ok(status)
    })?;
    let version = env!("CARGO_PKG_VERSION");
    let expected = json!({ "agentRunning": true, "version": version, "lastSyncAgeSeconds": null });
    has(&status, &expected)?;
    ensure!(status["lastErrorAgeSeconds"].is_u64(), "{status:#}");
    run(lab, "sluice status")?.says("none since the agent started")?;
    agent.terminate()?.exits(0)?;

    let preflight = run(lab, &format!("sluice preflight -o json {bad}"))?;
    finds(
        &preflight.exits(1)?.json()?,
        ["api", "failure"],
        &["Unauthorized"],
    )?;

    node.agent.start()?;
    let status = node.sluice_json("status")?;
    let is_well = status["lastSyncAgeSeconds"].is_u64() && status["lastError"].is_null();
    ensure!(is_well, "{status:#}");
    Ok(())
}

fn trace_tells_a_refusal_a_drop_and_silence_apart(lab: &Lab) -> Result<()> {
    let (node, client) = (lab.node(0), lab.add_pod("client", 0)?);
    let [deaf, barred, mute] = ["deaf", "barred", "mute"].map(|name| lab.add_pod(name, 0));
    let (deaf, barred, mute) = (deaf?, barred?, mute?);
    let wrong_port = lab.service("wrong-port").backends(&[&deaf]);
    let mut slice = wrong_port.slice(lab.family);
    for index in 0..2 {
        slice["ports"][index]["port"] = 8081.into();
    }
    lab.apply_object(&slice)?;
    lab.apply_object(&wrong_port.object())?;
    let dropped = lab.service("dropped").backends(&[&barred]);
    lab.apply(&dropped)?;
    let silent = lab.publish(lab.service("silent").backends(&[&mute]))?;
    let chain = |hook| format!("table inet wall {{ chain a {{ type filter hook {hook} priority 0;");
    let (ip, address) = (lab.family.pick("ip", "ip6"), barred.address(lab.family));
    // The node's refusal is an ICMP error too, and must not pass for the backend's.
    let rules = format!("{ip} daddr {address} meta l4proto udp reject; {ip} daddr {address} drop");
    let nft = || {
        let mut command = Command::new("nft");
        command.args(["-f", "-"]);
        command
    };
    node.output(&mut nft(), &format!("{} {rules}; }}; }}", chain("forward")))?;
    mute.output(
        &mut nft(),
        &format!("{} th dport 8080 drop; }}; }}", chain("input")),
    )?;

    let line = format!(
        "sluice trace --address {} -o json",
        client.address(lab.family)
    );
    let mut trace = Running::start(lab, &format!("timeout 60 {line}"))?;
    trace.await_listening()?;
    for protocol in Protocol::BOTH {
        (client.dial(protocol, wrong_port.cluster_ip())?).is(&Outcome::Refused)?;
        for service in [&dropped, &silent] {
            let _ = client.glance(protocol, service.cluster_ip())?;
        }
    }
    let mut failures = BTreeSet::new();
    for event in trace.json_frames()? {
        let event = event?;
        let words = ["service", "protocol", "event"].map(|it| event[it].as_str().unwrap_or("-"));
        ensure!(event["backend"].is_string(), "{event}");
        failures.extend((event["event"] != "opened").then(|| words.join(" ")));
        if failures.len() == 6 {
            break;
        }
    }
    let expected = [
        ("dropped", "dropped"),
        ("silent", "silent"),
        ("wrong-port", "rejected"),
    ]
    .map(|(name, event)| ["TCP", "UDP"].map(|it| format!("default/{name} {it} {event}")));
    ensure!(failures.iter().eq(expected.as_flattened()), "{failures:#?}");
    trace.stop()?;
    node.run("nft delete table inet wall")?;
    eventually("the table has gone with its process", || {
        ensure!(!node.run("nft list tables")?.contains("sluice-trace"));
        Ok(())
    })
}
