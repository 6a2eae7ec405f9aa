//! A firewall that drops by default lets through what it let through under kube-proxy.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use lab::{Family, Lab, Machine, Outcome, Protocol, Scenario, address::PODS};

use super::{
    case,
    changes::{Changes, delete_chains},
    flows::{Cast, HEALTH_CHECK_PORT, are_open, publish_local, until_fast},
    in_iptables_mode,
};
use crate::support::operator::{await_status, on_node};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        case(forward_chain_that_accepts_dnat_accepts_services),
        case(drop_policies_spare_services_and_health_checks).only(in_iptables_mode),
        case(ufw_spares_services_and_health_checks).only(in_iptables_mode),
        case(firewalld_spares_services),
    ]
}

/// firewalld in small.
fn forward_chain_that_accepts_dnat_accepts_services(lab: &Lab) -> Result<()> {
    let mut node = Changes::to(lab, lab.node(0));
    node.chain(
        "filter hook forward priority 10",
        "policy drop; ct status dnat accept",
    )?;
    only_services_pass(lab)
}

/// Docker and ufw in small.
fn drop_policies_spare_services_and_health_checks(lab: &Lab) -> Result<()> {
    let mut node = Changes::to(lab, lab.node(0));
    for chain in ["FORWARD", "INPUT"] {
        node.iptables(&format!(
            "-A {chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
        ))?;
        node.iptables(&format!("-P {chain} DROP"))?;
    }
    node.iptables(&format!("-A FORWARD -s {} -j ACCEPT", PODS.get(lab.family)))?;
    node.iptables("-A INPUT -i lo -j ACCEPT")?;
    node.iptables("-A INPUT -p ipv6-icmp -j ACCEPT")?;
    only_services_pass(lab)?;
    only_health_checks_enter(lab)
}

fn ufw_spares_services_and_health_checks(lab: &Lab) -> Result<()> {
    beside_ufw(lab, || {
        only_services_pass(lab)?;
        only_health_checks_enter(lab)
    })
}

pub fn beside_ufw(lab: &Lab, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let node = lab.node(0);
    let [v4, v6] = Family::BOTH.map(|family| PODS.get(family));
    // The first two lines are the package's own set-up. The third spares the node's sysctls.
    let script = format!(
        "cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
         chmod 640 /etc/ufw/*.rules
         : > /etc/ufw/sysctl.conf
         ufw route allow from {v4}
         ufw route allow from {v6}
         ufw --force enable"
    );
    run_unpacked(node, &script)?;
    check()?;
    Family::BOTH.into_iter().try_for_each(|family| {
        for chain in ["FORWARD", "INPUT"] {
            node.run(&format!("{} -P {chain} ACCEPT", family.iptables()))?;
        }
        delete_chains(node, family, "filter", "ufw")
    })
}

fn firewalld_spares_services(lab: &Lab) -> Result<()> {
    beside_firewalld(lab, || only_services_pass(lab))
}

/// firewalld starts first, as at boot, and empties iptables. Its rules outlast it here.
pub fn beside_firewalld(lab: &Lab, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let node = lab.node(0);
    node.agent.stop()?;
    let mut saved = Vec::new();
    for iptables in Family::BOTH.map(Family::iptables) {
        saved.push((iptables, node.run(&format!("{iptables}-save"))?));
    }
    let [v4, v6] = Family::BOTH.map(|family| PODS.get(family));
    let script = format!(
        "export DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus
         dbus-daemon --session --fork --address=$DBUS_SYSTEM_BUS_ADDRESS
         firewalld --nofork --nopid --log-target=console >&2 &
         until firewall-cmd --zone=trusted --add-source={v4} --add-source={v6}; do kill -0 $!; done"
    );
    run_unpacked(node, &script)?;
    for (iptables, rules) in saved {
        node.output(&mut Command::new(format!("{iptables}-restore")), &rules)?;
    }
    node.agent.start()?;
    check()?;
    node.run("nft delete table inet firewalld").map(drop)
}

/// Runs `script` with firewalld and ufw at hand. No process of it lives on.
fn run_unpacked(node: &Machine, script: &str) -> Result<()> {
    let root = Path::new(env!("LAB_TOOLS")).with_file_name("firewalls");
    ensure!(
        root.exists(),
        "firewalld and ufw are missing: `cargo xtask test` unpacks them"
    );
    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", "120", "unshare", "--mount", "--pid"])
        .args(["--fork", "--kill-child", "--mount-proc", "sh", "-es"])
        .arg(root)
        .arg(script);
    node.output(&mut command, include_str!("unpacked.sh"))
        .map(drop)
}

fn only_services_pass(lab: &Lab) -> Result<()> {
    for node in [0, 1] {
        let cast = Cast::with_backend_on(lab, node)?;
        until_fast(lab, || are_open(&cast.ways(lab), &cast.backend))?;
        if node == 0 {
            is_closed(lab.node(1), &cast.backend, lab.family)?;
        }
    }
    Ok(())
}

fn only_health_checks_enter(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("local", 0)?;
    publish_local(lab, &backend)?;
    await_status(lab, on_node(lab, HEALTH_CHECK_PORT), "/healthz", 200)?;
    is_closed(&lab.outside_client, lab.node(0), lab.family)
}

/// Shows that the firewall is there. Its refusal may be of any kind.
fn is_closed(client: &Machine, server: &Machine, family: Family) -> Result<()> {
    let outcome = client.glance(Protocol::Udp, server.endpoint(family));
    ensure!(
        outcome.and_then(Outcome::answer).is_err(),
        "the firewall lets {client} reach {server}"
    );
    Ok(())
}
