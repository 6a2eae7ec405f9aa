//! A second agent starts beside the first, as in a rolling upgrade.

use std::{
    fs, net::SocketAddr, os::unix::fs::PermissionsExt as _, path::PathBuf, thread, time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Pod, Scenario, Shape, eventually, scratch, sluice_binary};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use crate::support::{
    kernel::{PINS, await_all_pinned, becomes, pinned_ids, settings},
    operator::{HEALTH_PORT, await_status, get, on_node, restart_with},
    shell::run_script,
    traffic::{Stage, meanwhile},
};

pub fn scenarios() -> Vec<Scenario> {
    let once = |scenario: Scenario| scenario.only(Shape::is_default).in_one_family();
    vec![
        Scenario::new(upgrade_drops_no_flow_and_no_health_check)
            .widened()
            .only(Shape::is_default),
        once(Scenario::new(
            replaced_agent_writes_nothing_until_its_successor_is_gone,
        )),
        once(Scenario::new(
            agent_that_cannot_reach_the_api_displaces_none,
        )),
        once(Scenario::new(health_checks_ignore_a_lost_api_server).widened()),
        once(Scenario::new(build_that_fails_to_load_changes_nothing).widened()).on_manifests(),
        once(Scenario::new(removed_pins_let_no_second_agent_write)).on_manifests(),
        once(Scenario::new(other_users_cannot_touch_the_lock)).on_manifests(),
    ]
}

/// A health-check NodePort that says 200, for as long as the pod lives.
fn health_check(lab: &Lab) -> Result<(SocketAddr, Pod)> {
    let backend = lab.add_pod("local", 0)?;
    let local = lab.service("local").exposed().backends(&[&backend]);
    let local = local.with("externalTrafficPolicy", "Local");
    let at = on_node(lab, 32_000);
    lab.publish(local.with("healthCheckNodePort", at.port()))?;
    await_status(lab, at, "/", 200)?;
    Ok((at, backend))
}

fn all_answer(lab: &Lab, health_check: SocketAddr) -> Result<()> {
    let health = on_node(lab, HEALTH_PORT);
    for (at, path) in [
        (health_check, "/"),
        (health, "/healthz"),
        (health, "/livez"),
    ] {
        let reply = get(&lab.outside_client, at, path).with_context(|| format!("{at}{path}"))?;
        ensure!(reply.status() == 200, "{at}{path}: {reply:?}");
    }
    Ok(())
}

/// How many sockets listen on the node's `port`, on one of its addresses.
fn listeners(lab: &Lab, port: u16) -> Result<usize> {
    Ok(lab
        .node(0)
        .run(&format!("ss -Hltn sport {port}"))?
        .lines()
        .count())
}

fn upgrade_drops_no_flow_and_no_health_check(lab: &Lab) -> Result<()> {
    let (agent, stage) = (&lab.node(0).agent, Stage::new(lab)?);
    let (health_check, _backend) = health_check(lab)?;
    let mut held = stage.hold(2)?;
    let upgrades = || {
        // First the kubelet is quick to stop the old agent, and then slow.
        agent.upgrade(&[])?;
        let mut newcomer = agent.newcomer(None, &[])?;
        newcomer.await_ready()?;
        becomes("the number of listeners", &1, || {
            listeners(lab, HEALTH_PORT)
        })?;
        newcomer.succeed()
    };
    stage.under_load(&mut held, || {
        meanwhile(|| all_answer(lab, health_check), upgrades)
    })?;
    agent.stop().map(drop)
}

fn replaced_agent_writes_nothing_until_its_successor_is_gone(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let mut newcomer = node.agent.newcomer(None, &[])?;
    newcomer.await_ready()?;
    node.agent
        .probe()
        .context("the old agent is no longer ready")?;

    // With the new one frozen, any change would be the old one's.
    await_all_pinned(node)?;
    kill(
        Pid::from_raw(newcomer.process.pid().try_into()?),
        Signal::SIGSTOP,
    )?;
    let before = (pinned_ids(node)?, settings(node)?);
    let (pod, backend) = (node.plug_pod("newborn")?, lab.add_pod("backend", 1)?);
    let late = lab.service("late").backends(&[&backend]);
    lab.apply(&late)?;
    eventually("the other node serves it", || {
        lab.node(1)
            .glance(lab::Protocol::Udp, late.cluster_ip())?
            .answered_by(&backend)
    })?;
    becomes("the number of listeners", &1, || {
        listeners(lab, HEALTH_PORT)
    })?;
    ensure!(
        (pinned_ids(node)?, settings(node)?) == before,
        "the old agent has written"
    );
    ensure!(
        !node.sluice("services")?.contains("late"),
        "the old agent has synced"
    );

    drop(newcomer);
    lab.settle()?;
    for client in [&pod, &stage.client] {
        client.reaches(late.cluster_ip(), &backend)?;
    }
    await_status(lab, on_node(lab, HEALTH_PORT), "/healthz", 200).map(drop)
}

/// The old agent is frozen, so that it is slow to notice.
fn removed_pins_let_no_second_agent_write(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    await_all_pinned(node)?;
    let (old, start) = (node.agent.pid()?.try_into()?, node.agent.log().len());
    kill(Pid::from_raw(old), Signal::SIGSTOP)?;
    let while_frozen = || {
        let newcomer = node.agent.newcomer(None, &[])?;
        lab::within(Duration::from_mins(1), "the newcomer asks", || {
            ensure!(node.agent.log()[start..].contains("give way"));
            Ok(())
        })?;
        let _ = node.run(&format!("rm -r {PINS}"));
        for _ in 0..30 {
            let pins = node.run("find /sys/fs/bpf -mindepth 2 -type f")?;
            ensure!(pins.is_empty(), "the newcomer has pinned {pins}");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(newcomer)
    };
    let newcomer = while_frozen();
    kill(Pid::from_raw(old), Signal::SIGCONT)?;
    newcomer?.succeed()?;
    lab.settle()?;
    lab.await_served(&stage.client)
}

fn agent_that_cannot_reach_the_api_displaces_none(lab: &Lab) -> Result<()> {
    displaces_none(lab, "--master=https://127.0.0.1:1")?;
    // This one is answered, but has nothing to list.
    displaces_none(
        lab,
        &format!("--master=https://{}:6443/nowhere", lab::address::API_SERVER),
    )
}

fn displaces_none(lab: &Lab, master: &str) -> Result<()> {
    let agent = &lab.node(0).agent;
    let start = agent.log().len();
    let newcomer = agent.newcomer(None, &[master])?;
    // Its second try comes well after its programs have loaded.
    becomes("its failure", &true, || {
        Ok(agent.log()[start..].contains("WARN"))
    })?;
    let loaded = || {
        let open = fs::read_dir(format!("/proc/{}/fd", newcomer.process.pid()))?;
        let kinds = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        Ok(kinds
            .filter(|kind| kind.ends_with("anon_inode:bpf-prog"))
            .count()
            >= 2)
    };
    becomes("the loading of its programs", &true, loaded)?;
    for _ in 0..20 {
        lab.settle()?;
    }
    ensure!(newcomer.probe().is_err(), "the newcomer is ready");
    ensure!(
        !agent.log()[start..].contains("give way"),
        "it has asked for the lock"
    );
    agent.probe()
}

fn health_checks_ignore_a_lost_api_server(lab: &Lab) -> Result<()> {
    /// An agent turns unhealthy after two sync periods, which are a second each here.
    const OUTAGE: Duration = Duration::from_secs(3);
    let agent = &lab.node(0).agent;
    restart_with(lab, &json!({ "iptables": { "syncPeriod": "1s" } }), &[])?;
    let (health_check, _backend) = health_check(lab)?;
    let start = agent.log().len();
    let outage = || {
        becomes("the outage", &true, || {
            Ok(agent.log()[start..].contains("WARN"))
        })?;
        thread::sleep(OUTAGE);
        Ok(())
    };
    meanwhile(
        || all_answer(lab, health_check),
        || lab.api_server()?.while_down(outage),
    )?;
    lab.settle()?;
    agent.stop().map(drop)
}

/// A copy of Sluice whose programs the verifier refuses, since they lack the licence for the FIB.
fn broken_build() -> Result<PathBuf> {
    const LICENCE: &[u8] = b"Dual MIT/GPL\0";
    let mut bytes = fs::read(sluice_binary()?)?;
    let at = bytes.windows(LICENCE.len()).position(|it| it == LICENCE);
    bytes[at.context("the binary has no licence")?] = b'N';
    let path = scratch("broken")?.join("sluice");
    fs::write(&path, bytes)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
    Ok(path)
}

fn build_that_fails_to_load_changes_nothing(lab: &Lab) -> Result<()> {
    let (node, stage, build) = (lab.node(0), Stage::new(lab)?, broken_build()?);
    let mut held = stage.hold(1)?;
    await_all_pinned(node)?;
    let before = pinned_ids(node)?;
    let fails = |flags| {
        let start = node.agent.log().len();
        let failure = node
            .agent
            .newcomer(Some(&build), flags)?
            .await_ready()
            .err();
        ensure!(
            format!("{failure:?}").contains("exit status: 1"),
            "{failure:?}"
        );
        let log = node.agent.log().split_off(start);
        ensure!(
            log.contains("loading program sluice_") && log.contains("GPL"),
            "{log}"
        );
        ensure!(
            log.lines().count() < 20,
            "the whole verifier's log is there"
        );
        ensure!(pinned_ids(node)? == before, "the pins have changed");
        Ok(())
    };
    stage.under_load(&mut held, || {
        fails(&[]).context("beside an agent")?;
        lab.settle()?;
        node.agent.kill()?;
        fails(&["--max-flows=4096"]).context("with no agent")
    })
}

fn other_users_cannot_touch_the_lock(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    // Earlier versions left the folder open to all.
    node.agent.stop()?;
    node.run(&format!("chmod 755 {PINS}"))?;
    node.agent.start()?;
    let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let output = run_script(
        node,
        &format!("{nobody} ls /sys/fs/bpf && {nobody} flock -ns {PINS} true"),
    )?;
    ensure!(
        output.contains("sluice\nflock") && output.contains("Permission denied"),
        "{output}"
    );
    Ok(())
}
