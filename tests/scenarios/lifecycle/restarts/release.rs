//! The upgrade from the last release, whose programs translated every flow themselves.

mod flows;

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::{
    maps::{HashMap, Map, MapData},
    programs::TcAttachType::{Egress, Ingress},
};
use lab::{Lab, Network, Node, Proxy, Scenario, Shape, released_binary, sluice_binary};
use proxy_common::LAYOUT_VERSION;

use self::flows::{Cast, Flows};
use super::{cleanup::Snapshot, migration::is_migrating};
use crate::support::kernel::{PINS, becomes, tcx_chain};

/// What the release raised, with the kernel's defaults.
const SYSCTLS: [(&str, &str); 3] = [
    ("tcp_be_liberal", "0"),
    ("tcp_ignore_invalid_rst", "0"),
    ("tcp_timeout_unacknowledged", "300"),
];
const SYSCTL_FOLDER: &str = "/proc/sys/net/netfilter";

pub fn scenarios() -> Vec<Scenario> {
    fn on_each_path(shape: Shape) -> bool {
        [
            (Network::Routed, Proxy::SLUICE_ALL),
            (Network::Bridge { netfilter: false }, Proxy::SLUICE),
        ]
        .contains(&(shape.network, shape.proxy))
    }
    // Each has flows of both families.
    [
        Scenario::new(upgrade_from_the_release_breaks_and_moves_no_flow)
            .only(Shape::is_sluice)
            .everyday_on(on_each_path),
        Scenario::new(upgrade_from_the_release_survives_kills_half_way)
            .only(Shape::is_sluice)
            .everyday_on(|shape| {
                shape.proxy == Proxy::SLUICE
                    && [Network::Routed, Network::Bridge { netfilter: true }]
                        .contains(&shape.network)
            }),
        Scenario::new(init_container_restores_what_the_release_raised).only(Shape::is_default),
        // Without bridge netfilter, a flow within the bridge needs a program for its replies.
        Scenario::new(cleanup_removes_the_release_and_keeps_its_flows)
            .only(|shape| {
                shape.is_sluice() && shape.network != Network::Bridge { netfilter: false }
            })
            .everyday_on(Shape::is_default),
    ]
    .map(|scenario| scenario.in_one_family().spoils_cluster())
    .into()
}

fn uninstall(lab: &Lab) -> Result<()> {
    lab.nodes.iter().try_for_each(|node| {
        node.agent.stop()?;
        node.sluice("cleanup").map(drop)
    })
}

fn install_release(lab: &Lab) -> Result<()> {
    let release = released_binary()?;
    let starts = (lab.nodes.iter()).map(|node| node.agent.newcomer(Some(&release), &[]));
    (starts.collect::<Result<Vec<_>>>()?.into_iter()).try_for_each(lab::Newcomer::succeed)
}

/// Has the release serve the cluster, and carry flows of every kind.
fn with_release(lab: &Lab, work: impl FnOnce(&mut Flows) -> Result<()>) -> Result<()> {
    let cast = Cast::new(lab)?;
    uninstall(lab)?;
    install_release(lab)?;
    let mut flows = cast.open()?;
    let found = leftovers(lab.node(0))?.concat();
    let raises_sysctls = matches!(lab.shape.proxy, Proxy::SLUICE | Proxy::SLUICE_WITH_XDP);
    ensure!(
        ["20942", "sluice_lo"].iter().all(|it| found.contains(it))
            && (raised_sysctls(lab.node(0))?.len() == SYSCTLS.len() || !raises_sysctls),
        "the release has only {found}"
    );
    work(&mut flows)
}

fn raised_sysctls(node: &Node) -> Result<Vec<String>> {
    let mut raised = Vec::new();
    for (name, usual) in SYSCTLS {
        let value = node.run(&format!("cat {SYSCTL_FOLDER}/nf_conntrack_{name}"))?;
        raised.extend((value.trim() != usual).then(|| format!("{name}={value}")));
    }
    Ok(raised)
}

/// What the release puts on a node, and today's agent does not.
fn leftovers(node: &Node) -> Result<Vec<String>> {
    let mut found = raised_sysctls(node)?;
    for listing in [
        "ip -4 rule",
        "ip -6 rule",
        "ip -4 route show table all",
        "ip -6 route show table all",
        &format!("find {PINS}"),
        "nft list tables",
    ] {
        let is_old = |line: &&str| {
            ["20942", "sluice_lo", "former", "affinity", "inet sluice-"]
                .iter()
                .any(|word| line.contains(word))
        };
        found.extend(node.run(listing)?.lines().filter(is_old).map(str::to_owned));
    }
    let bridges = node.run("ip -brief link show type bridge")?;
    let bridges = bridges.lines().filter_map(|line| line.split(' ').next());
    for device in bridges.chain(["lo"]) {
        for hook in [Ingress, Egress] {
            let programs = tcx_chain(node, device, hook)?.into_iter();
            found.extend(programs.map(|program| format!("{program} on {device}")));
        }
    }
    Ok(found)
}

fn is_upgraded(node: &Node) -> Result<()> {
    becomes("what the release left", &[""; 0], || leftovers(node))?;
    ensure!(
        node.sluice_json("status")?["layout"] == LAYOUT_VERSION,
        "the layout is old"
    );
    ensure!(
        !node.agent.log().contains("so they end"),
        "the agent has given flows up"
    );
    Ok(())
}

fn upgrade_from_the_release_breaks_and_moves_no_flow(lab: &Lab) -> Result<()> {
    with_release(lab, |flows| {
        for node in &lab.nodes {
            flows.in_use_during(|| node.agent.upgrade(&[]))?;
            is_upgraded(node)?;
            (flows.check()).with_context(|| format!("after the upgrade of {}", node.name()))?;
        }
        Ok(())
    })
}

fn upgrade_from_the_release_survives_kills_half_way(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let former = Path::new(PINS).join("former");
    let has_new_maps = || Path::new(PINS).join("maps/fast").exists();
    let hands_flows_over = || {
        let tables = Command::new("nft").args(["list", "tables"]).output();
        tables.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("sluice-upgrade"))
    };
    let opens_no_flows = || {
        let map = MapData::from_pin(former.join("addresses")).map(Map::HashMap);
        let map = map.and_then(HashMap::<_, [u8; 16], u8>::try_from);
        map.is_ok_and(|addresses| addresses.keys().next().is_none())
    };
    let moments: [(&str, &(dyn Fn() -> bool + Sync)); _] = [
        ("the new maps are in place", &has_new_maps),
        ("flows are going to conntrack", &hands_flows_over),
        ("the old programs open no more flows", &opens_no_flows),
    ];
    with_release(lab, |flows| {
        // Without bridge netfilter, a new flow within the bridge needs one set of programs whole.
        flows.opens_more = lab.shape.network != Network::Bridge { netfilter: false };
        let mut cut_short = 0;
        for (moment, has_come) in moments {
            let kill = || {
                let _doomed = node.agent.newcomer(None, &[])?;
                let start = Instant::now();
                node.enter(|| {
                    // On a busy machine, the moment may pass unseen.
                    while !has_come() && (former.exists() || !has_new_maps()) {
                        ensure!(start.elapsed() < Duration::from_mins(1), "it never came");
                        std::thread::sleep(Duration::from_micros(200));
                    }
                    Ok(())
                })
            };
            (flows.in_use_during(kill).and_then(|()| flows.check()))
                .with_context(|| format!("with a kill when {moment}"))?;
            cut_short += usize::from(is_migrating(node)?);
        }
        ensure!(cut_short > 0, "every kill came too late");
        flows.in_use_during(|| node.agent.upgrade(&[]))?;
        is_upgraded(node)?;
        flows.opens_more = true;
        flows.check()
    })
}

fn init_container_restores_what_the_release_raised(lab: &Lab) -> Result<()> {
    let init = |node: &Node| {
        let mut init = Command::new(sluice_binary()?);
        init.args(["run", "--init-only", "--config"]);
        node.output(init.arg(node.agent.config_file()), "")?;
        let raised = raised_sysctls(node)?;
        ensure!(raised.is_empty(), "{} still has {raised:?}", node.name());
        Ok(())
    };
    let upgrade_as_in_a_container = |node: &Node| {
        node.run(&format!("mount -o bind,ro {SYSCTL_FOLDER} {SYSCTL_FOLDER}"))?;
        let newcomer = node.agent.newcomer(None, &[])?;
        newcomer.succeed()?;
        node.run(&format!("umount {SYSCTL_FOLDER}")).map(drop)
    };
    with_release(lab, |flows| {
        let (first, second) = (lab.node(0), lab.node(1));
        flows.in_use_during(|| init(first))?;
        flows.check().context("while the release still serves")?;
        flows.in_use_during(|| upgrade_as_in_a_container(first))?;
        is_upgraded(first)?;

        // With no init container, the agent says what is left to do.
        flows.in_use_during(|| upgrade_as_in_a_container(second))?;
        let remedy = "sysctl -w net.netfilter.nf_conntrack_tcp_be_liberal=0";
        second.agent.logs(&["WARN", remedy])?;
        init(second)?;
        flows.check()
    })
}

fn cleanup_removes_the_release_and_keeps_its_flows(lab: &Lab) -> Result<()> {
    let (node, cast) = (lab.node(0), Cast::new(lab)?);
    uninstall(lab)?;
    let before = Snapshot::take(lab)?;
    install_release(lab)?;
    let mut flows = cast.open()?;
    ensure!(!leftovers(node)?.is_empty(), "the release has left nothing");
    node.agent.kill()?;
    node.sluice("cleanup")?;
    before.is_restored()?;
    flows.check_those_of_conntrack()
}
