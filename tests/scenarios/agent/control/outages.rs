//! The API server restarts, goes silent, or is slow, and the node loses nothing.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use lab::{
    Answer, Connection, Datagrams, Lab, Machine, Protocol, Scenario, Service, eventually, within,
};
use serde_json::json;

use crate::support::{
    contents::{contents, equal_a_fresh_starts},
    operator::{metric, restart_with, scrape},
    relay::{CONNECTION_EACH, Relay},
};

const STALENESS: &str = "sluice_api_staleness_seconds";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(changes_during_an_outage_are_caught_up_with).widened(),
        Scenario::new(restart_without_the_api_server_moves_no_flow).widened(),
        Scenario::new(dead_watch_is_replaced).widened(),
        Scenario::new(dead_watch_is_replaced_within_a_minute_by_default).long(),
        Scenario::new(nothing_is_written_from_a_partial_list).widened(),
    ]
}

fn await_backend(limit: u64, client: &Machine, web: &Service, backend: &Machine) -> Result<()> {
    within(
        Duration::from_secs(limit),
        "the new backend answers",
        || {
            client
                .glance(Protocol::Tcp, web.cluster_ip())?
                .answered_by(backend)
        },
    )?;
    let answers = client.spread(Protocol::Tcp, web.cluster_ip(), 20)?;
    ensure!(answers.keys().eq([backend.name()]), "{answers:?}");
    Ok(())
}

/// The second node's agent sees the server restart. The first one's also misses changes that the
/// server can no longer tell of.
fn changes_during_an_outage_are_caught_up_with(lab: &Lab) -> Result<()> {
    let (server, relay) = (lab.api_server()?, Relay::start()?);
    let clients = [lab.add_pod("client-0", 0)?, lab.add_pod("client-1", 1)?];
    let [a, b, c] = [
        lab.add_pod("a", 1)?,
        lab.add_pod("b", 1)?,
        lab.add_pod("c", 1)?,
    ];
    restart_with(lab, &json!({}), &[&relay.flag()])?;
    let doomed = lab.publish(lab.service("doomed").exposed().backends(&[&a]))?;
    let web = lab.publish(lab.service("web").backends(&[&a]))?;

    relay.refuse();
    let web = web.backends(&[&b]);
    lab.apply(&web)?;
    lab.delete_object(&doomed.object())?;
    server.compact()?;
    server.restart()?;
    clients[0].reaches(web.cluster_ip(), &a)?;
    relay.recover();
    await_backend(30, &clients[0], &web, &b)?;

    let web = web.backends(&[&c]);
    lab.apply(&web)?;
    clients
        .iter()
        .try_for_each(|client| await_backend(30, client, &web, &c))?;
    lab.settle()?;
    equal_a_fresh_starts(lab)
}

/// Live flows, and who answered each.
struct Flows {
    to: SocketAddr,
    udp: Vec<Datagrams>,
    tcp: Vec<Connection>,
    answers: Vec<Answer>,
}

impl Flows {
    fn open(lab: &Lab, client: &Machine, to: SocketAddr) -> Result<Self> {
        let mut flows = Self {
            to,
            udp: (0..50)
                .map(|_| client.udp(lab.family))
                .collect::<Result<_>>()?,
            tcp: (0..20).map(|_| client.connect(to)).collect::<Result<_>>()?,
            answers: Vec::new(),
        };
        flows.answers = flows.ask()?;
        Ok(flows)
    }

    fn ask(&mut self) -> Result<Vec<Answer>> {
        let udp = self.udp.iter().map(|flow| flow.ask(self.to));
        let all = udp.chain(self.tcp.iter_mut().map(Connection::ask));
        all.map(|outcome| outcome?.answer()).collect()
    }

    fn have_not_moved(&mut self) -> Result<()> {
        ensure!(self.ask()? == self.answers, "a flow has moved");
        Ok(())
    }
}

/// Starts the agent. `meanwhile` runs once its metrics are served, and must let it get ready.
fn start_hindered(lab: &Lab, flags: &[&str], meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let start = scope.spawn(|| lab.node(0).agent.start_in(&[CONNECTION_EACH], flags));
        let outcome = within(Duration::from_secs(30), "metrics are served", || {
            scrape(lab)
        })
        .and_then(|_| meanwhile());
        outcome.and(start.join().map_err(|_| anyhow!("the start panicked"))?)
    })
}

fn restart_without_the_api_server_moves_no_flow(lab: &Lab) -> Result<()> {
    let (server, agent) = (lab.api_server()?, &lab.node(0).agent);
    let (client, a, b) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("a", 0)?,
        lab.add_pod("b", 1)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&a, &b]))?;
    let mut flows = Flows::open(lab, &client, web.cluster_ip())?;

    server.stop();
    let outcome = agent.kill().and_then(|()| {
        start_hindered(lab, &[], || {
            let newcomer = lab.add_pod("newcomer", 0)?;
            flows.have_not_moved()?;
            ensure!(newcomer.spread(Protocol::Tcp, web.cluster_ip(), 40)?.len() == 2);
            ensure!(
                (
                    agent.get(10256, "/livez")?.0,
                    agent.get(10256, "/healthz")?.0
                ) == (200, 503)
            );
            server.start()
        })
    });
    server.start().and(outcome)?;
    lab.settle()?;
    flows.have_not_moved()
}

fn dead_watch_is_replaced(lab: &Lab) -> Result<()> {
    outlive_dead_watch(lab, "--watch-seconds=1", 20)
}

fn dead_watch_is_replaced_within_a_minute_by_default(lab: &Lab) -> Result<()> {
    outlive_dead_watch(lab, "--v=0", 55)
}

fn outlive_dead_watch(lab: &Lab, flag: &str, limit: u64) -> Result<()> {
    let relay = Relay::start()?;
    let (client, old, new) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("old", 1)?,
        lab.add_pod("new", 1)?,
    );
    restart_with(lab, &json!({}), &[&relay.flag(), flag])?;
    let web = lab.publish(lab.service("web").backends(&[&old]))?;

    relay.silence();
    let silenced = Instant::now();
    let web = web.backends(&[&new]);
    lab.apply(&web)?;
    client.reaches(web.cluster_ip(), &old)?;
    eventually("the silence shows", || {
        let seconds = metric(lab, STALENESS)?;
        ensure!(seconds > 3.0, "it is {seconds}");
        Ok(())
    })?;
    await_backend(limit, &client, &web, &new)?;
    within(
        Duration::from_secs(limit * 2),
        "every watch has been heard of since the silence",
        || {
            let since = silenced.elapsed().as_secs_f64();
            ensure!(metric(lab, STALENESS)? < since - 1.0);
            Ok(())
        },
    )?;
    lab.node(0).agent.stop().map(drop)
}

/// The Services' list comes whole, and that of the slices stalls halfway.
fn nothing_is_written_from_a_partial_list(lab: &Lab) -> Result<()> {
    let (node, relay) = (lab.node(0), Relay::start()?);
    let (client, a, b) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("a", 0)?,
        lab.add_pod("b", 1)?,
    );
    let _filler = lab.api_server()?.fill(lab.family, 50, 50)?;
    let web = lab.service("web").backends(&[&a]);
    // One slice is listed before the fillers', and one after them.
    let mut early = web.clone().backends(&[&b]).slice(lab.family);
    early["metadata"]["name"] = "early".into();
    lab.apply_object(&early)?;
    let web = lab.publish(web)?;
    let mut flows = Flows::open(lab, &client, web.cluster_ip())?;

    let start_slowly = |meanwhile: &mut dyn FnMut() -> Result<()>| {
        let before = contents(lab).unwrap_or_default();
        relay.stall_after(250_000);
        start_hindered(lab, &[&relay.flag()], || {
            let outcome = await_other_watches(lab, &relay).and_then(|()| {
                meanwhile()?;
                ensure!(contents(lab)? == before, "the maps have changed");
                Ok(())
            });
            relay.recover();
            outcome
        })
    };
    node.agent.kill()?;
    start_slowly(&mut || flows.have_not_moved())?;
    flows.have_not_moved()?;

    node.agent.stop()?;
    node.sluice("cleanup")?;
    let resolver = client.udp(lab.family)?;
    start_slowly(&mut || {
        ensure!(resolver.glance(web.cluster_ip())?.answer().is_err());
        Ok(())
    })?;
    lab.settle()?;
    resolver.ask(web.cluster_ip())?.answer()?;
    node.agent.stop().map(drop)
}

/// Four lists have begun, and three have ended and given way to watches.
fn await_other_watches(lab: &Lab, relay: &Relay) -> Result<()> {
    let host = relay.url().replace("https://", "");
    let series = format!(r#"rest_client_requests_total{{code="200",host="{host}",method="GET"}}"#);
    crate::support::operator::await_metric(lab, &series, 7.0)
}
