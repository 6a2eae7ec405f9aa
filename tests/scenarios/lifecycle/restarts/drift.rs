//! Others share the hooks, or change what Sluice has put on the node.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use aya::programs::TcAttachType::{Egress, Ingress};
use lab::{Family, Frontend, Lab, Load, Machine, Probes, Scenario, UPLINK, eventually};
use proxy_common::node::{Attachment, Device, Hooks};

use super::with_xdp;
use crate::support::{
    kernel::{
        ForeignProgram, PINS, Place, await_all_pinned, becomes, entries, index_of, pinned_ids,
        spelt, tcx_chain,
    },
    operator::metric,
    traffic::{Stage, check_all},
};

pub fn scenarios() -> Vec<Scenario> {
    let once = |scenario: Scenario| scenario.on_manifests().only(with_xdp).in_one_family();
    vec![
        once(Scenario::new(
            lost_filter_comes_back_and_one_ahead_is_reported,
        ))
        .spoils_cluster(),
        once(Scenario::new(lost_attachments_pins_and_entries_come_back).widened()),
        once(Scenario::new(removed_folder_of_pins_comes_back)).spoils_cluster(),
        once(Scenario::new(program_put_ahead_is_overtaken)),
        once(Scenario::new(restarts_leave_other_programs_and_one_copy_of_ours).widened())
            .spoils_cluster(),
        once(Scenario::new(
            foreign_xdp_program_stays_and_the_device_is_served_by_tc,
        ))
        .spoils_cluster(),
    ]
}

fn repairs(lab: &Lab, kind: &str) -> Result<f64> {
    metric(
        lab,
        &format!("sluice_node_repairs_total{{kind=\"{kind}\"}}"),
    )
}

fn status_of(lab: &Lab, device: &str) -> Result<Attachment> {
    let all = entries::<u32, Attachment>(lab.node(0), "attachments")?;
    let found = all.into_iter().find(|(_, it)| it.device.as_str() == device);
    Ok(found.context("the device has no status")?.1)
}

fn lost_attachments_pins_and_entries_come_back(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let mut held = stage.hold(1)?;
    let kinds = ["attachment", "pin", "device_entry"];
    let counts = || {
        kinds
            .iter()
            .map(|kind| repairs(lab, kind))
            .collect::<Result<Vec<_>>>()
    };
    ensure!(
        counts()? == [0.0; 3],
        "pods that came and went count as {:?}",
        counts()?
    );
    let (pod, uplink) = (
        index_of(node, stage.client.link())?,
        index_of(node, UPLINK)?,
    );
    let entry = || {
        Ok(entries::<u32, Device>(node, "devices")?
            .into_iter()
            .find(|it| it.0 == uplink))
    };
    let before = entry()?;

    node.run(&format!(
        "bpftool link detach pinned {PINS}/links/{pod}-ingress"
    ))?;
    // With its pin, an XDP link goes too.
    let has_xdp = lab.shape.has_xdp();
    node.run(&format!(
        "rm -f {PINS}/links/{uplink}-xdp {PINS}/maps/flows {PINS}/programs/sluice_out"
    ))?;
    node.run(&format!(
        "bpftool map delete pinned {PINS}/maps/devices key {}",
        spelt(&uplink)
    ))?;

    let attachments = if has_xdp { 2.0 } else { 1.0 };
    becomes("the repairs", &[attachments, 2.0, 1.0], counts)?;
    becomes("the uplink's entry", &before, entry)?;
    becomes("the pod's hook", &["sluice_in"], || {
        tcx_chain(node, stage.client.link(), Ingress)
    })?;
    becomes("XDP", &has_xdp, || {
        Ok(node
            .run(&format!("ip link show {UPLINK}"))?
            .contains("prog/xdp"))
    })?;
    stage.hold(1)?;
    // The pins are the old maps', or the flows would end with this agent.
    node.agent.kill()?;
    node.agent.start()?;
    check_all(&mut held)
}

fn removed_folder_of_pins_comes_back(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let mut held = stage.hold(1)?;
    await_all_pinned(node)?;
    let names = || Ok(pinned_ids(node)?.into_keys().collect::<Vec<_>>());
    let before = names()?;
    // The agent may make the folder again before `rm` is done.
    let _ = node.run(&format!("rm -r {PINS}"));
    becomes("the pins", &before, names)?;
    becomes("the lock", &true, || {
        Ok(node.sluice_json("status")?["agentRunning"] == true)
    })?;
    eventually("the agent is ready", || node.agent.probe())?;
    check_all(&mut held)
}

fn program_put_ahead_is_overtaken(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let (mut held, link) = (stage.hold(1)?, stage.client.link());
    stage.under_load(&mut held, || {
        let _ahead = (ForeignProgram::new(None)?.on(node, link, Ingress, Place::First)?).on(
            node,
            link,
            Egress,
            Place::First,
        )?;
        becomes("ingress", &["sluice_in", "count_tc"], || {
            tcx_chain(node, link, Ingress)
        })?;
        becomes("egress", &["sluice_out", "count_tc"], || {
            tcx_chain(node, link, Egress)
        })?;
        becomes("the repairs", &2.0, || repairs(lab, "order"))
    })
}

fn lost_filter_comes_back_and_one_ahead_is_reported(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let (mut held, link) = (stage.hold(1)?, stage.client.link());
    node.agent.upgrade(&["--prefer-clsact"])?;
    node.run(&format!("tc qdisc del dev {link} clsact"))?;
    let filters = || {
        Ok(node
            .run(&format!("tc filter show dev {link} ingress"))?
            .matches("name sluice")
            .count())
    };
    becomes("the number of filters", &1, filters)?;
    ensure!(
        repairs(lab, "attachment")? > 0.0,
        "the repair is not counted"
    );
    check_all(&mut held)?;

    // Within one priority, the last to come runs first.
    let mut tc = Command::new("tc");
    let add = format!("filter add dev {link} ingress prio 1 protocol all bpf bytecode");
    node.output(tc.args(add.split(' ')).arg("1,6 0 0 0"), "")?;
    let is_reported = || {
        Ok(status_of(lab, link)?
            .problem
            .as_str()
            .contains("runs before"))
    };
    becomes("the report", &true, is_reported)
}

fn restarts_leave_other_programs_and_one_copy_of_ours(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let senders: [&Machine; 3] = [&lab.router, &lab.outside_server, &lab.outside_client];
    let foreign = |n: usize, place| {
        ForeignProgram::new(Some(senders[n].address(Family::V4)))?.on(node, UPLINK, Ingress, place)
    };
    node.agent.stop()?;
    node.run(&format!("tc qdisc add dev {UPLINK} clsact"))?;
    let strangers = [
        foreign(0, Place::First)?,
        foreign(1, Place::Last)?,
        foreign(2, Place::Classic)?,
    ];

    for round in 1..=10 {
        node.agent.start()?;
        for sender in senders {
            let socket = sender.enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:0")?))?;
            socket.send_to(b"count me", node.endpoint(Family::V4))?;
        }
        let counts = || {
            strangers
                .iter()
                .map(ForeignProgram::count)
                .collect::<Result<Vec<_>>>()
        };
        becomes("the strangers' counts", &[round; 3], counts)?;
        let chain = tcx_chain(node, UPLINK, Ingress)?;
        ensure!(chain == ["sluice_in", "count_tc", "count_tc"], "{chain:?}");
        node.agent.kill()?;
    }
    let mut connection = lab
        .outside_client
        .connect(stage.web.at(Frontend::NodePort(0)))?;
    connection.ask()?.answer().map(drop)
}

fn foreign_xdp_program_stays_and_the_device_is_served_by_tc(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    node.agent.stop()?;
    node.sluice("cleanup")?;
    let nothing = Load {
        client: [255; 4],
        node: [0; 4],
        backend: [0; 4],
        backend_port: [0; 2],
    };
    let mut foreign = Probes::new(nothing)?;
    foreign.count_in_xdp(node, UPLINK)?;
    node.agent.start()?;

    let status = status_of(lab, UPLINK)?;
    let problem = "no XDP, so it stays on TC: another XDP program is attached";
    ensure!(
        (status.hooks, status.problem.as_str()) == (Hooks::TCX, problem),
        "{status:?}"
    );
    node.agent.logs(&["WARN", UPLINK, problem])?;
    let attached = node.run(&format!("ip link show {UPLINK}"))?;
    ensure!(attached.contains("count_xdp"), "{attached}");
    stage.hold(1).map(drop)
}
