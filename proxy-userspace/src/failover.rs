//! Finds the backends that have stopped answering, so that the sync can pass them over.
//!
//! The nftables table takes [`samples`] of each backend's new flows. A [`case`] weighs their fate
//! against the node's own [`probe`]. [`departed`] ends the connections of a dead backend
//! that has left its Service.

mod case;
mod departed;
mod probe;
mod report;
mod samples;
mod view;

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use prometheus_client::registry::Registry;
use proxy_common::net::{Address, L4Addr};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep_until,
};
use tracing::{debug, warn};

use self::{
    case::Case,
    departed::Departure,
    report::Report,
    samples::{Samples, State},
    view::View,
};
use crate::{
    bpf::maps::Maps,
    linux::{
        conntrack::{self, Conntrack},
        cpu::cpu_time,
        nftables::Table,
    },
    model::{route::RouteChange, silence::Silent},
    nat::{
        self,
        failover::{self, Counts, Traffic},
    },
};

const TICK: Duration = Duration::from_millis(100);
/// However many backends are in use, following their samples takes a tenth of a CPU at most.
const REST_PER_TICK: u32 = 10;
/// Up to so many backends are probed while they are idle too, so that the probe can be believed
/// when the first flow finds one dead.
const MOST_IDLE: usize = 1000;

/// The sync's end of failover.
pub struct Link {
    pub silent: watch::Receiver<Silent>,
    routes: mpsc::UnboundedSender<Vec<RouteChange>>,
    frontends: HashSet<L4Addr>,
}

impl Link {
    /// For routes that the table has. It passes on only those that have failover, or had it.
    pub fn tell(&mut self, routes: &[RouteChange]) {
        let concerns = |(frontend, route): &&RouteChange| {
            let fails_over = route.as_ref().is_some_and(|it| it.port.fails_over);
            if fails_over {
                self.frontends.insert(*frontend);
            }
            fails_over || self.frontends.remove(frontend)
        };
        let routes: Vec<_> = routes.iter().filter(concerns).cloned().collect();
        if !routes.is_empty() {
            // If the other end has gone, it has an error of its own to end the agent with.
            let _ = self.routes.send(routes);
        }
    }
}

pub struct Failover {
    maps: Arc<Maps>,
    report: Report,
    view: View,
    /// Of the backends that have had flows or probes.
    cases: HashMap<L4Addr, Case>,
    /// How many samples the table had counted at the last tick.
    asked: Counts,
    samples: Samples,
    probes: JoinSet<(L4Addr, Option<bool>)>,
    /// The backends that have just lost their new flows, and may have some that wait in vain.
    abandoned: HashSet<L4Addr>,
    sweeps: JoinSet<Result<()>>,
}

impl Failover {
    pub fn new(maps: Arc<Maps>, registry: &mut Registry) -> Self {
        Self {
            maps,
            report: Report::register(registry),
            view: View::default(),
            cases: HashMap::new(),
            asked: Counts::new(),
            samples: Samples::default(),
            probes: JoinSet::new(),
            abandoned: HashSet::new(),
            sweeps: JoinSet::new(),
        }
    }

    pub fn start(self) -> (Link, impl Future<Output = Result<()>>) {
        let (routes_in, routes) = mpsc::unbounded_channel();
        let (silent_in, silent) = watch::channel(Silent::new());
        let (departures_in, departures) = mpsc::unbounded_channel();
        let link = Link {
            silent,
            routes: routes_in,
            frontends: HashSet::new(),
        };
        let running = async move {
            let resetting = departed::run(self.maps.clone(), departures);
            tokio::try_join!(self.run(routes, silent_in, departures_in), resetting).map(drop)
        };
        (link, running)
    }

    async fn run(
        mut self,
        mut routes: mpsc::UnboundedReceiver<Vec<RouteChange>>,
        silent: watch::Sender<Silent>,
        departures: mpsc::UnboundedSender<Departure>,
    ) -> Result<()> {
        let (mut table, mut next_tick) = (Table::open(nat::TABLE)?, Instant::now());
        let mut conntrack = Conntrack::open()?;
        loop {
            tokio::select! {
                Some(changes) = routes.recv() => self.follow(changes, &departures),
                Some(probed) = self.probes.join_next() => {
                    let (backend, is_answered) = probed?;
                    if let Some(case) = self.cases.get_mut(&backend) {
                        case.end_probe(is_answered, Instant::now());
                    }
                }
                Some(swept) = self.sweeps.join_next() => {
                    if let Err(error) = swept? {
                        warn!("unanswered flows stay with a silent backend: {error:#}");
                    }
                }
                () = sleep_until(next_tick.into()), if self.is_busy(&silent) => {
                    let (start, spent) = (Instant::now(), cpu_time());
                    match self.read_samples(&mut table, &mut conntrack, start) {
                        Ok(()) => {
                            let verdicts = self.judge(start);
                            silent.send_if_modified(|known| mem::replace(known, verdicts) != *known);
                        }
                        // Any commit to nftables interrupts a dump.
                        Err(error) => debug!("reading failover's samples: {error:#}"),
                    }
                    self.sweep(start);
                    next_tick = start + TICK.max(cpu_time().saturating_sub(spent) * REST_PER_TICK);
                }
                else => pending().await,
            }
        }
    }

    fn is_busy(&self, silent: &watch::Sender<Silent>) -> bool {
        !(self.view.is_empty() && self.abandoned.is_empty() && silent.borrow().is_empty())
    }

    fn follow(&mut self, routes: Vec<RouteChange>, departures: &mpsc::UnboundedSender<Departure>) {
        let news = self.view.change(routes);
        self.abandoned.extend(self.report.change(&news.ports));
        for &backend in &news.arrived {
            let _ = departures.send(Departure::Undone(backend));
            if self.view.count_backends() <= MOST_IDLE {
                self.case(backend, Instant::now());
            }
        }
        for &backend in &news.departed {
            let case = self.cases.get(&backend);
            let trusts_probe = case.is_some_and(|it| it.trusts_probe(Instant::now()));
            let _ = departures.send(Departure::Left {
                backend,
                trusts_probe,
            });
            if case.is_some_and(Case::is_suspect) {
                self.abandoned.insert(backend);
            }
        }
        self.cases.retain(|backend, _| self.view.has(backend));
    }

    fn case(&mut self, backend: L4Addr, now: Instant) -> Option<&mut Case> {
        let new = || Case::new(backend.protocol, now);
        (self.view.has(&backend)).then(|| self.cases.entry(backend).or_insert_with(new))
    }

    fn read_samples(
        &mut self,
        table: &mut Table,
        conntrack: &mut Conntrack,
        now: Instant,
    ) -> Result<()> {
        let (asked, listed) = (Traffic::Asked.read(table)?, failover::samples(table)?);
        // Only the counts tell of a flow that this node has no route for, or drops.
        for (backend, count) in &asked {
            if self.asked.get(backend) != Some(count)
                && let Some(case) = self.case(*backend, now)
            {
                case.ask(now);
            }
        }
        self.asked = asked;
        let mut findings = self.samples.follow(listed, now, |original| {
            samples::look(&self.maps, conntrack, original)
                .inspect_err(|error| debug!("looking at a sampled flow: {error:#}"))
                .ok()?
        });
        // Any answer outweighs the rest.
        findings.sort_by_key(|it| matches!(it.state, State::Answered(_)));
        // The clients that have had answers, by frontend and backend.
        let mut served = HashMap::<_, Vec<Address>>::new();
        for it in findings {
            let frontend = self.view.frontend(it.original.to());
            match (self.case(it.backend, now), it.state) {
                (None, _) => {}
                (Some(case), State::Waiting) => case.ask(now),
                (Some(case), State::Hidden) => case.ask_unseen(now),
                (Some(case), State::Answered(answer)) => {
                    case.hear(answer, now);
                    self.abandoned.remove(&it.backend);
                    let clients = served.entry((frontend, it.backend)).or_default();
                    clients.push(answer.client);
                }
            }
        }
        for (backend, case) in self.cases.iter_mut().filter(|(_, it)| it.is_suspect()) {
            let answered = |frontend, other| {
                let clients = served.get(&(frontend, other)).into_iter().flatten();
                clients
                    .filter(|it| case.admits_witness(it))
                    .map(|_| 1.0)
                    .sum()
            };
            let missed = self.view.fair_share(backend, answered);
            case.compare(missed);
        }
        Ok(())
    }

    /// Starts the probes that are due, and returns the backends that are to be passed over.
    fn judge(&mut self, now: Instant) -> Silent {
        let date = Timestamp::now().as_second().try_into().unwrap_or(u32::MAX);
        let checks_idle = self.view.count_backends() <= MOST_IDLE;
        // Suspects come first, and the others leave them half of the room.
        for (is_urgent, room) in [
            (true, probe::MOST_AT_ONCE),
            (false, probe::MOST_AT_ONCE / 2),
        ] {
            for (&backend, case) in &mut self.cases {
                if case.is_suspect() == is_urgent
                    && self.probes.len() < room
                    && case.begin_probe(now, checks_idle)
                {
                    self.probes
                        .spawn(async move { (backend, probe::answers(backend).await) });
                }
            }
        }
        let verdict =
            |(backend, case): (&L4Addr, &mut Case)| Some((*backend, case.decide(now, date)?));
        self.cases.iter_mut().filter_map(verdict).collect()
    }

    /// Deletes conntrack's unanswered entries, so that a SYN or a query that comes again picks again.
    fn sweep(&mut self, now: Instant) {
        let is_due = |backend: &L4Addr| {
            let case = self.cases.get(backend);
            self.sweeps.is_empty() && !case.is_some_and(|it| it.may_yet_answer(now))
        };
        let backends: HashSet<_> = self.abandoned.extract_if(is_due).collect();
        if backends.is_empty() {
            return;
        }
        let maps = self.maps.clone();
        self.sweeps.spawn_blocking(move || {
            let mut table = Conntrack::open()?;
            conntrack::each_redirected(|entry| {
                if entry.is_answered
                    || !backends.contains(&entry.reply.from())
                    || !maps.fails_over(&entry.original.to())?
                {
                    return Ok(());
                }
                table.delete(entry)
            })?;
            table.flush()?;
            maps.new_service_epoch()
        });
    }
}
