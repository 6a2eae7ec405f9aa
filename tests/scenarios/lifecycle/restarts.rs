//! The agent dies, is upgraded or is meddled with, and the traffic goes on.

mod cleanup;
mod drift;
mod handover;
mod migration;
mod release;
mod soak;

use std::{thread, time::Instant};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Network, Proxy, Scenario, Shape};

use crate::support::traffic::{Held, Stage, check_all};

pub fn scenarios() -> Vec<Scenario> {
    let killed = Scenario::new(kill_at_any_moment_breaks_and_moves_no_flow);
    let mut all = vec![
        killed.only(Shape::is_default),
        killed
            .long()
            .only(|shape| shape.is_sluice() && !shape.is_default()),
    ];
    all.extend(
        [
            handover::scenarios(),
            migration::scenarios(),
            release::scenarios(),
            drift::scenarios(),
            cleanup::scenarios(),
            soak::scenarios(),
        ]
        .concat(),
    );
    all
}

/// One node that has programs of every kind attached.
fn with_xdp(shape: Shape) -> bool {
    shape.network == Network::Routed && shape.proxy == Proxy::SLUICE_WITH_XDP
}

fn kill_at_any_moment_breaks_and_moves_no_flow(lab: &Lab) -> Result<()> {
    const KILLS: u32 = 4;
    let (agent, stage) = (&lab.node(0).agent, Stage::new(lab)?);
    let mut held = stage.hold(17)?;
    let backends = |held: &[Held]| held.iter().filter(|it| it.first.backend == "a").count();
    ensure!(
        (1..held.len()).contains(&backends(&held)),
        "one backend has all flows"
    );

    stage.under_load(&mut held, || {
        agent.kill()?;
        let start = Instant::now();
        agent.start()?;
        let start_up = start.elapsed();
        agent.kill()?;
        // The verifier takes the first half, in which nothing changes.
        let mut dice = fastrand::Rng::with_seed(lab.family.pick(4, 6));
        for _ in 0..KILLS {
            let _doomed = agent.newcomer(None, &[])?;
            thread::sleep(start_up.mul_f32(0.5 + dice.f32() / 2.0));
        }
        stage.hold(1).context("with no agent")?;
        agent.start()
    })?;
    lab.settle()?;
    check_all(&mut held)
}
