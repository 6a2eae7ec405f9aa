//! Failover under direct server return, where the first node sees none of the victim's answers.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Lab, Protocol, Scenario, Stream, eventually, within};

use super::{
    AMPLE, Stage, bar_node, causes, everyday, is_reset_in_time, long, rules_are_sound,
    with_failover,
};
use crate::support::direct_return::{published, sees_client};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        everyday(Scenario::new(relayed_flows_leave_a_dead_backend)),
        long(Scenario::new(relayed_failover_meets_its_deadlines)),
        long(Scenario::new(relayed_connection_to_a_lost_node_is_reset)).spoils_cluster(),
        long(Scenario::new(relayed_connection_to_a_dead_pod_is_reset)),
    ]
}

fn stage<'a>(lab: &'a Lab, algorithm: &str) -> Result<Stage<'a>> {
    let mut it = Stage::new(lab)?;
    let web = it.web.annotated("sluice/forwarding", "dsr");
    (it.web, _) = published(lab, web.annotated("sluice/algorithm", algorithm))?;
    it.await_probes()?;
    let answer = it.connect_to_victim(it.clients()[2])?.ask()?.answer()?;
    sees_client(lab, answer.peer).map(|()| it)
}

fn relayed_flows_leave_a_dead_backend(lab: &Lab) -> Result<()> {
    let it = stage(lab, "maglev")?;
    let (client, to) = it.clients()[2];
    let mut held = it.connect_to_victim((client, to))?;
    let query = eventually("a query reaches the victim", || {
        let socket = client.udp(lab.family)?;
        socket.ask(to)?.answered_by(&it.victim).map(|_| socket)
    })?;
    it.victim.ignore("tcp flags syn")?;
    // About half of these meet it first.
    let stream = Stream {
        to,
        patience: AMPLE,
        ..it.stream(Protocol::Tcp, 25)
    };
    let connects = client.stream(stream)?;
    ensure!(
        connects
            .iter()
            .all(|(_, by)| by.as_deref() == Some("living")),
        "{connects:?}"
    );
    held.ask()?.answered_by(&it.victim)?;

    // The probe is of TCP, and nothing else tells this node of a UDP backend's life.
    within(AMPLE, "the victim is passed over for UDP too", || {
        client.udp(lab.family)?.send(to)?;
        ensure!(causes(lab, &it.web)?.len() == 2);
        lab.settle()
    })?;
    query.ask(to)?.answered_by(&it.victim)?;
    (0..25).try_for_each(|_| client.reaches(to, &it.living))?;
    rules_are_sound(lab)
}

fn relayed_failover_meets_its_deadlines(lab: &Lab) -> Result<()> {
    let it = stage(lab, "random")?;
    let (client, to) = it.clients()[2];
    // Probes of a backend that lives would be at their rarest by now, if they grew rarer.
    let requests = client.stream(Stream {
        to,
        ..it.stream(Protocol::Udp, 900)
    })?;
    ensure!(requests.iter().all(|(_, by)| by.is_some()));
    it.victim.fall_silent()?;
    it.recovers_in_time((client, to), 5)?;
    it.victim.answer_again()?;
    it.await_return(Duration::from_secs(10))
}

fn dies_and_leaves(it: &Stage<'_>, die: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut connection = it.connect_to_victim(it.clients()[2])?;
    die()?;
    is_reset_in_time(&mut connection, || {
        it.lab.apply(&it.web.clone().backends(&[&it.living]))
    })
}

fn relayed_connection_to_a_lost_node_is_reset(lab: &Lab) -> Result<()> {
    let it = stage(lab, "maglev")?;
    dies_and_leaves(&it, || lab.router.cut_off(lab.node(1)))?;
    lab.router.reconnect(lab.node(1))
}

fn relayed_connection_to_a_dead_pod_is_reset(lab: &Lab) -> Result<()> {
    let (it, draining) = (stage(lab, "random")?, lab.add_pod("draining", 1)?);
    let other = with_failover(lab, "other", &[&draining]).annotated("sluice/forwarding", "dsr");
    let (other, to) = published(lab, other)?;
    let mut drains = lab.outside_client.connect(to)?;
    sees_client(lab, drains.ask()?.answer()?.peer)?;
    // It lives, though it has begun to ignore the probe.
    bar_node(lab, &draining, &[])?;
    lab.apply(&other.backends(&[&it.living]))?;
    dies_and_leaves(&it, || it.victim.fall_silent())?;
    drains.ask()?.answered_by(&draining).map(drop)
}
