//! Services come and go in a map that has little room, while the agent is killed now and then.

use anyhow::{Result, ensure};
use lab::{Lab, Scenario, Service, Shape, address::OUTSIDE_SERVERS, eventually};
use proxy_common::{
    net::L4Addr,
    service::{ServiceId, ServiceName, Slot},
};
use serde_json::{Value, json};

use crate::support::{
    kernel::{PINS, becomes, entries},
    operator::await_metric,
    traffic::{Stage, check_all},
};

const ROOM: usize = 64;

pub fn scenarios() -> Vec<Scenario> {
    [
        Scenario::new(churn_leaks_nothing_and_overflow_heals).widened(),
        Scenario::new(ten_thousand_cycles_leak_nothing).long(),
    ]
    .map(|it| {
        it.on_manifests()
            .only(Shape::is_default)
            .in_one_family()
            .spoils_cluster()
    })
    .into()
}

/// A slice of endpoints that lead nowhere. Each takes two entries, one for each port.
fn slice(lab: &Lab, service: &Service, count: u16, is_terminating: bool) -> Value {
    let conditions =
        json!({ "ready": !is_terminating, "serving": true, "terminating": is_terminating });
    let endpoint = |n| json!({ "addresses": [OUTSIDE_SERVERS.host(100 + n).get(lab.family)], "conditions": conditions });
    let mut slice = service.slice(lab.family);
    slice["endpoints"] = (0..count).map(endpoint).collect();
    slice
}

/// The agent keeps a pinned map's size. This one does not grow, and has an entry for each port.
fn shrink_names(lab: &Lab) -> Result<()> {
    let (node, pin) = (lab.node(0), format!("{PINS}/maps/service_names"));
    let (key, value) = (size_of::<ServiceId>(), size_of::<ServiceName>());
    node.agent.stop()?;
    node.run(&format!("rm {pin}"))?;
    node.run(&format!(
        "bpftool map create {pin} type hash key {key} value {value} entries {ROOM} name service_names flags 1"
    ))?;
    node.agent.start()
}

fn churn(lab: &Lab, cycles: usize, kills: usize) -> Result<()> {
    const AT_ONCE: usize = 5;
    let (node, mut dice) = (lab.node(0), fastrand::Rng::with_seed(17));
    let usage = || {
        let status = node.sluice_json("status")?;
        let is_ours = |map: &&Value| {
            [
                "frontends",
                "services",
                "service_names",
                "backends",
                "endpoints",
                "targets",
            ]
            .iter()
            .any(|name| map["name"] == *name)
        };
        anyhow::Ok(
            status["maps"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(is_ours)
                .cloned()
                .collect::<Vec<_>>(),
        )
    };
    let baseline = usage()?;
    let services: Vec<_> = (0..AT_ONCE)
        .map(|n| lab.service(&format!("brief-{n}")))
        .collect();
    let steps = 3 * cycles / AT_ONCE;
    let fatal = dice.choose_multiple(0..steps, kills);
    for step in 0..steps {
        for service in &services {
            let slice = slice(lab, service, dice.u16(1..=2), step % 3 == 1);
            for object in [slice, service.object()] {
                if step % 3 == 2 {
                    lab.delete_object(&object)?;
                } else {
                    lab.apply_object(&object)?;
                }
            }
        }
        if fatal.contains(&step) {
            node.agent.kill()?;
            node.agent.start()?;
        }
        lab.settle()?;
    }
    eventually("the maps are as they were", || {
        ensure!(usage()? == baseline, "{:?}, not {baseline:?}", usage()?);
        Ok(())
    })?;
    let in_kernel = u32::try_from(entries::<Slot, L4Addr>(node, "backends")?.len())?;
    await_metric(
        lab,
        r#"sluice_map_entries{map="backends"}"#,
        in_kernel.into(),
    )
}

fn ten_thousand_cycles_leak_nothing(lab: &Lab) -> Result<()> {
    shrink_names(lab)?;
    churn(lab, 10_000, 100)
}

fn churn_leaks_nothing_and_overflow_heals(lab: &Lab) -> Result<()> {
    shrink_names(lab)?;
    let stage = Stage::new(lab)?;
    let mut held = stage.hold(1)?;
    churn(lab, 50, 3)?;

    let (large, late) = (lab.service("large"), lab.service("late"));
    let taken = || Ok(entries::<ServiceId, ServiceName>(lab.node(0), "service_names")?.len());
    let ports = (1..ROOM - taken()?).map(|n| json!({ "name": format!("p{n}"), "port": n }));
    lab.apply_object(
        &large
            .clone()
            .with("ports", ports.collect::<Value>())
            .object(),
    )?;
    becomes("the names", &(ROOM - 1), taken)?;
    lab.apply_object(&slice(lab, &late, 15, false))?;
    lab.apply_object(&late.object())?;
    lab.node(0)
        .agent
        .logs(&["ERROR", "default/late", "map service_names is full at 64"])?;
    check_all(&mut held)?;
    stage.hold(1)?;

    lab.delete_object(&large.object())?;
    eventually("the late Service has its room", || {
        let served = lab.node(0).sluice_json("services --service late")?;
        let is_whole = served[0]["backends"] == 15 && served[1]["backends"] == 15;
        ensure!(is_whole, "{served}");
        Ok(())
    })?;
    (lab.node(0).agent).logs(&["default/late is programmed in full"])?;
    check_all(&mut held)
}
