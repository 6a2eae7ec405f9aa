//! Everything happens, in a seeded order, under a thousand long flows and a stream of short ones.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    net::SocketAddr,
    process::{self, Command},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Network, Outcome, Pod, Protocol, Proxy, Scenario, Service,
    Shape, eventually, output_of,
};

use crate::support::{
    contents::equal_a_fresh_starts,
    traffic::{Held, meanwhile},
};

const SEED: u64 = 1;
const LONG_FLOWS: usize = 1000;
const BACKENDS: usize = 3;
/// An allocator keeps some of what a burst has needed.
const MOST_GROWTH_KIB: u64 = 4096;

pub fn scenarios() -> Vec<Scenario> {
    let on_overlay = |shape: Shape| shape.network == Network::Vxlan && shape.proxy == Proxy::SLUICE;
    [
        Scenario::new(soak_for_half_a_minute).only(Shape::is_default),
        Scenario::new(soak_for_twenty_minutes)
            .only(on_overlay)
            .long(),
    ]
    .map(|scenario| scenario.in_one_family().spoils_cluster())
    .into()
}

fn soak_for_half_a_minute(lab: &Lab) -> Result<()> {
    soak(lab, Duration::from_secs(30))
}

fn soak_for_twenty_minutes(lab: &Lab) -> Result<()> {
    soak(lab, Duration::from_mins(20))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    ReplaceBackend,
    AddClient,
    Kill,
    Upgrade,
    Resize,
    RestartApiServer,
}

/// It is shuffled and dealt whole at least once, so that every run has every event.
const DECK: [Event; 10] = {
    use Event::{AddClient, Kill, ReplaceBackend, Resize, RestartApiServer, Upgrade};
    [
        ReplaceBackend,
        ReplaceBackend,
        ReplaceBackend,
        AddClient,
        AddClient,
        Kill,
        Kill,
        Upgrade,
        Resize,
        RestartApiServer,
    ]
};

/// A backend only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Standing {
    Serving,
    /// The API has the change, and the agents may have it.
    Leaving,
    /// The change is programmed.
    Removed,
}

#[derive(Default)]
struct Roster(Mutex<BTreeMap<String, Standing>>);

impl Roster {
    fn now(&self) -> BTreeMap<String, Standing> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn set(&self, backend: &Pod, standing: Standing) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.insert(backend.name().to_owned(), standing);
    }

    /// Fails if what `pick` returns was removed before it began.
    fn picks_well<T>(
        &self,
        pick: impl FnOnce() -> Result<T>,
        backend: impl Fn(&T) -> &str,
    ) -> Result<T> {
        let (before, picked) = (self.now(), pick()?);
        let name = backend(&picked);
        ensure!(
            before.get(name) != Some(&Standing::Removed),
            "{name} is removed, and got a packet"
        );
        Ok(picked)
    }

    fn open(&self, (client, to): Way, protocol: Protocol) -> Result<Held> {
        self.picks_well(
            || Held::open(client, protocol, to),
            |flow| &flow.first.backend,
        )
    }

    /// TCP stays with its backend whatever happens, and UDP for as long as that serves.
    fn check(&self, flow: &mut Held) -> Result<()> {
        if flow.protocol() == Protocol::Tcp {
            return flow.check();
        }
        let ask = || match flow.ask()? {
            // As under kube-proxy, an answer that is on its way when the flow is swept is lost,
            // or arrives untranslated.
            Outcome::TimedOut | Outcome::WrongSource(_)
                if self.now()[&flow.first.backend] > Standing::Serving =>
            {
                flow.ask()?.answer()
            }
            outcome => outcome.answer(),
        };
        let answer = self.picks_well(ask, |answer| &answer.backend);
        let answer = answer.with_context(|| format!("UDP that led to {:?}", flow.first))?;
        let may_move = self.now()[&flow.first.backend] > Standing::Serving;
        ensure!(
            answer == flow.first || may_move,
            "{:?} became {answer:?}",
            flow.first
        );
        flow.first = answer;
        Ok(())
    }
}

type Way<'a> = (&'a Machine, SocketAddr);

struct World<'a> {
    lab: &'a Lab,
    roster: &'a Roster,
    dice: fastrand::Rng,
    services: [Service; 2],
    serving: VecDeque<Pod>,
    /// Removed, but alive for the connections that drain.
    draining: VecDeque<Pod>,
    pods_made: usize,
}

impl World<'_> {
    fn add_backend(&mut self) -> Result<()> {
        self.pods_made += 1;
        let pod =
            (self.lab).add_pod(&format!("backend-{}", self.pods_made), self.dice.usize(..2))?;
        self.roster.set(&pod, Standing::Serving);
        self.serving.push_back(pod);
        Ok(())
    }

    fn publish(&self) -> Result<()> {
        let backends: Vec<&Machine> = self.serving.iter().map(|pod| &**pod).collect();
        for (service, family) in self.services.iter().zip(Family::BOTH) {
            self.lab.apply(&service.clone().backends(&backends))?;
            self.lab.settle_in(family)?;
        }
        Ok(())
    }

    fn play(&mut self, event: Event) -> Result<()> {
        let (lab, agent) = (self.lab, &self.lab.node(0).agent);
        match event {
            Event::ReplaceBackend => {
                self.add_backend()?;
                let oldest = self.serving.pop_front().context("no backend")?;
                self.roster.set(&oldest, Standing::Leaving);
                self.publish()?;
                self.roster.set(&oldest, Standing::Removed);
                self.draining.push_back(oldest);
                Ok(())
            }
            Event::AddClient => {
                let pod = lab.add_pod("visitor", self.dice.usize(..2))?;
                for service in &self.services {
                    self.roster
                        .open((&pod, service.cluster_ip()), Protocol::Tcp)?
                        .close()?;
                }
                pod.remove()
            }
            Event::Kill => agent.kill().and_then(|()| agent.start()),
            Event::Upgrade => agent.upgrade(&[]),
            Event::Resize => {
                agent.upgrade(&[&format!("--max-flows={}", self.dice.u32(100_000..200_000))])
            }
            Event::RestartApiServer => lab.api_server()?.restart().and_then(|()| lab.settle()),
        }
    }
}

/// A process's resident KiB and open descriptors.
fn footprint(pid: u32) -> Result<(u64, usize)> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count();
    Ok((resident.context("no RssAnon")?.trim().parse()?, descriptors))
}

fn soak(lab: &Lab, length: Duration) -> Result<()> {
    let start = Instant::now();
    output_of(
        Command::new("prlimit").args(["--nofile=4096:", "--pid", &process::id().to_string()]),
        "",
    )?;
    let (roster, client) = (Roster::default(), lab.add_pod("client", 0)?);
    let mut world = World {
        lab,
        roster: &roster,
        dice: fastrand::Rng::with_seed(SEED),
        services: Family::BOTH
            .map(|family| Service::new(&format!("soak-{family}"), family).exposed()),
        serving: VecDeque::new(),
        draining: VecDeque::new(),
        pods_made: 0,
    };
    (0..BACKENDS).try_for_each(|_| world.add_backend())?;
    world.publish()?;
    let mut ways: Vec<Way> = Vec::new();
    for service in &world.services {
        ways.push((&client, service.cluster_ip()));
        ways.push((lab.node(0), service.cluster_ip()));
        ways.push((&lab.outside_client, service.at(Frontend::NodePort(0))));
    }
    let way = |n: usize| ways[n / 2 % ways.len()];
    let open = |n: usize| roster.open(way(n), Protocol::BOTH[n % 2]);
    let mut long = (0..LONG_FLOWS).map(open).collect::<Result<Vec<_>>>()?;
    // The second node's agent is never restarted, so that is where a leak would show.
    let survivor = lab.node(1).agent.pid()?;
    let at_first = footprint(survivor)?;

    let (mut deck, mut played, mut short) = (Vec::new(), 0, 0);
    while played < DECK.len() || start.elapsed() < length {
        if deck.is_empty() {
            deck = DECK.to_vec();
            world.dice.shuffle(&mut deck);
        }
        let event = deck.pop().context("no event")?;
        let short_flow = || {
            short += 1;
            open(short)?.close()
        };
        let long_flows = || long.iter_mut().try_for_each(|flow| roster.check(flow));
        meanwhile(long_flows, || meanwhile(short_flow, || world.play(event)))
            .with_context(|| format!("event {played}, {event:?}"))?;
        played += 1;

        while world.draining.len() > 1
            && let Some(pod) = world.draining.pop_front()
        {
            for (n, flow) in long
                .iter_mut()
                .enumerate()
                .filter(|(_, it)| it.first.backend == pod.name())
            {
                std::mem::replace(flow, open(n)?).close()?;
            }
            pod.remove()?;
        }
    }
    println!("{played} events and {short} short flows");

    long.into_iter().try_for_each(Held::close)?;
    eventually(
        "no connection is left, and the second agent has not grown",
        || {
            let flows = lab.node(0).sluice_json("flows --protocol tcp")?;
            let open = flows
                .as_array()
                .into_iter()
                .flatten()
                .find(|flow| flow["state"] == "open");
            ensure!(open.is_none(), "{open:?}");
            let (memory, descriptors) = footprint(survivor)?;
            ensure!(
                memory <= at_first.0 + MOST_GROWTH_KIB && descriptors <= at_first.1,
                "{at_first:?} KiB and descriptors have become {memory} and {descriptors}"
            );
            Ok(())
        },
    )?;
    equal_a_fresh_starts(lab)
}
