//! The maps change their size under live flows, or have a layout that the agent does not know.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Node, Scenario, Shape};
use proxy_common::LAYOUT_VERSION;

use super::with_xdp;
use crate::support::{
    kernel::{PINS, await_all_pinned, pinned_ids, put},
    traffic::{Stage, check_all},
};

pub fn scenarios() -> Vec<Scenario> {
    let once = |scenario: Scenario| scenario.on_manifests().only(with_xdp).in_one_family();
    let on_two_nodes = |scenario: Scenario| scenario.only(Shape::is_default).in_one_family();
    let resized = Scenario::new(resizing_breaks_no_flow);
    vec![
        resized.only(Shape::is_default),
        resized
            .long()
            .only(|shape| shape.is_sluice() && !shape.is_default()),
        on_two_nodes(Scenario::new(migration_survives_a_kill_half_way)),
        on_two_nodes(Scenario::new(table_does_not_shrink_below_its_flows)),
        once(Scenario::new(unknown_layout_is_left_whole)),
    ]
}

fn capacity(node: &Node) -> Result<u64> {
    let shown = node.run(&format!("bpftool -j map show pinned {PINS}/maps/flows"))?;
    let shown: serde_json::Value = serde_json::from_str(&shown)?;
    shown["max_entries"].as_u64().context("no capacity")
}

pub fn is_migrating(node: &Node) -> Result<bool> {
    node.enter(|| {
        Ok(["former", "next"]
            .iter()
            .any(|it| Path::new(PINS).join(it).exists()))
    })
}

fn resizing_breaks_no_flow(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let (mut busy, mut idle) = (stage.hold(2)?, stage.hold(2)?);
    busy.extend(stage.hold_direct(4)?);
    idle.extend(busy.split_off(busy.len() - 4));
    let usual = capacity(node)?;
    stage.under_load(&mut busy, || {
        node.agent.upgrade(&["--max-flows=30000"])?;
        ensure!(capacity(node)? == 30_000, "the table has not shrunk");
        node.agent.stop()?;
        node.agent.start()
    })?;
    ensure!(
        capacity(node)? == usual && !is_migrating(node)?,
        "the table has not grown"
    );
    check_all(&mut idle)
}

fn migration_survives_a_kill_half_way(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let mut held = stage.hold(2)?;
    held.extend(stage.hold_direct(20)?);
    node.agent.kill()?;
    let mut cut_short = 0;
    // Each start but the third asks for yet another size, so migrations pile up.
    for (round, millis) in [0, 1, 3, 6, 10, 0, 2, 15].into_iter().enumerate() {
        let size = 20_000 + round - usize::from(round == 2);
        let newcomer = node
            .agent
            .newcomer(None, &[&format!("--max-flows={size}")])?;
        node.enter(|| {
            // Programs are pinned just after the maps have changed places.
            let pin = Path::new(PINS).join("programs/sluice_in");
            let inode = || {
                std::fs::metadata(&pin)
                    .ok()
                    .map(|it| std::os::unix::fs::MetadataExt::ino(&it))
            };
            let (before, start) = (inode(), Instant::now());
            let has_begun =
                || inode() != before || round == 0 && Path::new(PINS).join("next").exists();
            while !has_begun() {
                ensure!(
                    start.elapsed() < Duration::from_mins(1),
                    "no migration begins"
                );
                thread::sleep(Duration::from_micros(100));
            }
            thread::sleep(Duration::from_millis(millis));
            Ok(())
        })?;
        drop(newcomer);
        cut_short += usize::from(is_migrating(node)?);
        check_all(&mut held).with_context(|| format!("after kill {round}"))?;
    }
    ensure!(cut_short > 0, "every kill came too late");
    node.agent.start()?;
    ensure!(!is_migrating(node)?, "the migration is not finished");
    stage.hold(1)?;
    check_all(&mut held)
}

fn table_does_not_shrink_below_its_flows(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let (mut held, before) = (stage.hold_direct(12)?, capacity(node)?);
    node.agent.stop()?;
    node.agent.start_with(&["--max-flows=16"])?;
    node.agent
        .logs(&["WARN", "--max-flows", "flows are alive"])?;
    ensure!(capacity(node)? == before, "the table has shrunk");
    check_all(&mut held)
}

fn unknown_layout_is_left_whole(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let mut held = stage.hold(1)?;
    await_all_pinned(node)?;
    node.agent.kill()?;
    put(node, "layout", &0_u32, &(LAYOUT_VERSION + 1))?;
    let before = pinned_ids(node)?;

    let refusal = format!("{:?}", node.agent.newcomer(None, &[])?.await_ready());
    let expected = format!("have layout {}", LAYOUT_VERSION + 1);
    ensure!(
        refusal.contains(&expected) && refusal.contains("left as they are"),
        "{refusal}"
    );
    ensure!(pinned_ids(node)? == before, "the pins have changed");
    stage.hold(1)?;
    check_all(&mut held)?;
    put(node, "layout", &0_u32, &LAYOUT_VERSION)
}
