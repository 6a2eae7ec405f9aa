//! Resets the connections to a backend that has left its Service and is dead.
//!
//! Deleting a connection's entry from conntrack is enough: the client's next segment goes to
//! another backend, which answers with a reset. A SYN in the frontend's name makes the client send
//! a segment at once.

use std::{
    collections::{HashMap, HashSet},
    future::{pending, ready},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt as _, stream};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use proxy_common::{
    flow::{Flow, Phase, Role},
    net::{L4Addr, Protocol, Tuple},
};
use socket2::{Domain, Socket, Type};
use tokio::{
    sync::mpsc,
    task::spawn_blocking,
    time::{sleep, sleep_until},
};
use tracing::{debug, info, warn};

use super::probe;
use crate::{
    bpf::{self, maps::Maps},
    linux::{
        conntrack::{self, Conntrack, Entry, Stage},
        cpu::cpu_time,
        nftables::{Chain, Contents, Field, Hook, Rule, Table},
    },
    nat::failover::{self, Traffic},
};

/// It is there only while a departed backend ignores probes, and its connections are not idle.
const TABLE: &str = "sluice-departed";
/// Marks the SYNs, with the frontend's port in its low half. The agent may not bind a low port, so
/// the table sets that. It also keeps conntrack from taking them for new connections.
const NUDGE: u32 = 0x51c0_0000;
/// By then a client that sends has given up by itself.
const WATCH_FOR: Duration = Duration::from_mins(15);
const SHORTEST_REST: Duration = Duration::from_secs(1);
const REST_PER_DUMP: u32 = 10;

pub enum Departure {
    Left { backend: L4Addr, trusts_probe: bool },
    Undone(L4Addr),
}

struct Departed {
    at: Instant,
    trusts_probe: bool,
    /// `None` until conntrack has been read. No new ones can come.
    connections: Option<Vec<Connection>>,
}

/// The tuples of the client's packets and of the replies.
struct Connection {
    original: Tuple,
    reply: Tuple,
    /// The backend's node, if the connection is relayed to that.
    home: Option<L4Addr>,
    /// When its conntrack entry was to expire, at the last look. Each packet moves that.
    expires_at: Option<Instant>,
}

impl Departed {
    fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().flatten()
    }

    /// This node sees no answers on a relayed connection, so it can go only by probes: of the
    /// backend and of its node. A node that lives resets such connections by itself.
    fn home(&self) -> Option<L4Addr> {
        (self.connections().find_map(|it| it.home)).filter(|_| self.trusts_probe)
    }
}

type All = HashMap<L4Addr, Departed>;

pub async fn run(maps: Arc<Maps>, mut news: mpsc::UnboundedReceiver<Departure>) -> Result<()> {
    let mut all = All::new();
    loop {
        while all.is_empty() {
            let Some(first) = news.recv().await else {
                return pending().await;
            };
            hear(&mut all, &first);
        }
        while let Ok(next) = news.try_recv() {
            hear(&mut all, &next);
        }
        let start = Instant::now();
        let its_maps = maps.clone();
        let list = move || {
            let (spent, listed) = (cpu_time(), list_connections(&its_maps, &mut all));
            (listed, cpu_time().saturating_sub(spent), all)
        };
        let (listed, cost);
        (listed, cost, all) = spawn_blocking(list).await?;
        let next_dump = start + cost * REST_PER_DUMP;
        if let Err(error) = listed.and(reset_the_dead(&maps, &mut all).await) {
            warn!("connections stay with a departed backend: {error:#}");
        }
        all.retain(|_, it| it.at.elapsed() < WATCH_FOR);
        if news.is_empty() {
            sleep(SHORTEST_REST).await;
        }
        sleep_until(next_dump.into()).await;
    }
}

fn hear(all: &mut All, departure: &Departure) {
    match *departure {
        Departure::Left {
            backend,
            trusts_probe,
        } if backend.protocol == Protocol::TCP => {
            let (at, connections) = (Instant::now(), None);
            all.insert(
                backend,
                Departed {
                    at,
                    trusts_probe,
                    connections,
                },
            );
        }
        // The sweeper moves UDP flows.
        Departure::Left { .. } => {}
        Departure::Undone(backend) => _ = all.remove(&backend),
    }
}

fn is_open(entry: &Entry) -> bool {
    entry.zone == 0 && matches!(entry.stage, Stage::Open | Stage::HalfClosed(_))
}

fn is_owned(flow: &Flow) -> bool {
    flow.is_unknown_to_conntrack()
        && matches!(flow.phase(Protocol::TCP), Phase::Open | Phase::HalfClosed)
}

/// Forgets the backends that have none left. One that is still open is enough to know.
fn list_connections(maps: &Maps, all: &mut All) -> Result<()> {
    let is_new = |(backend, it): (&L4Addr, &Departed)| {
        it.connections.is_none().then(|| (*backend, Vec::new()))
    };
    let mut found: HashMap<_, Vec<_>> = all.iter().filter_map(is_new).collect();
    if !found.is_empty() {
        let mut add = |is_open: bool, original: Tuple, reply: Tuple, home| {
            // Another Service may lead to the same backend, and not have asked for failover.
            if let Some(connections) = found.get_mut(&reply.from()).filter(|_| is_open)
                && maps.fails_over(&original.to())?
            {
                connections.push(Connection {
                    original,
                    reply,
                    home,
                    expires_at: None,
                });
            }
            Ok(())
        };
        // A flow goes from the programs to conntrack, so it is looked for in that order.
        maps.flows.scan_kept(|key, flow| {
            let node = L4Addr::new(flow.source, flow.backend_port, key.protocol);
            let home = (flow.role == Role::RELAYED).then_some(node);
            add(is_owned(flow), *key, flow.delivered(key).reversed(), home)
        })?;
        conntrack::each_redirected(|entry| add(is_open(entry), entry.original, entry.reply, None))?;
    }
    let mut table = Conntrack::open()?;
    for (backend, departed) in all.iter_mut() {
        let entries =
            (departed.connections).get_or_insert_with(|| found.remove(backend).unwrap_or_default());
        while let Some(last) = entries.last()
            && !last.is_owned(maps)?
            && last.entry(&mut table)?.is_none()
        {
            entries.pop();
        }
    }
    all.retain(|_, it| it.connections().next().is_some());
    Ok(())
}

impl Connection {
    fn is_owned(&self, maps: &Maps) -> Result<bool> {
        let flow = maps.flows.find(&self.original)?;
        Ok(flow.is_some_and(|it| {
            is_owned(&it) && it.delivered(&self.original) == self.reply.reversed()
        }))
    }

    /// Whether the client has sent something that the backend has not acknowledged.
    fn awaits_acknowledgment(&self, maps: &Maps, table: &mut Conntrack) -> Result<bool> {
        /// In milliseconds. No acknowledgment of the client's own comes so late.
        const LATE: u32 = 500;
        if let Some(flow) = maps.flows.find(&self.original)?.filter(is_owned) {
            return Ok(self.home.is_none() && flow.forward.seen_at.since(flow.reply.seen_at) > LATE);
        }
        if let (Some(sent), Some(heard)) =
            (maps.fast.get(&self.original)?, maps.fast.get(&self.reply)?)
            && sent.has_unacknowledged_data(&heard)
        {
            return Ok(true);
        }
        Ok(self
            .entry(table)?
            .is_some_and(|it| it.stage == Stage::Open && it.client_awaits_acknowledgment))
    }

    /// Whether conntrack has seen a packet since the last call.
    fn has_stirred(&mut self, table: &mut Conntrack) -> Result<bool> {
        /// Conntrack gives whole seconds.
        const ROUNDING: Duration = Duration::from_millis(1500);
        let Some(entry) = self.entry(table)? else {
            return Ok(false);
        };
        let new = Instant::now() + Duration::from_secs(entry.timeout.into());
        let is_same = (self.expires_at).is_some_and(|old| new.max(old) - new.min(old) < ROUNDING);
        if !is_same {
            self.expires_at = Some(new);
        }
        Ok(!is_same)
    }

    /// The table counts no packet of a flow that they own.
    fn is_heard_by_the_programs(&self, maps: &Maps) -> Result<bool> {
        const LATELY: u32 = 3000;
        let (now, flow) = (bpf::now()?, maps.flows.find(&self.original)?);
        Ok(flow.is_some_and(|it| is_owned(&it) && now.since(it.reply.seen_at) < LATELY))
    }

    fn entry(&self, table: &mut Conntrack) -> Result<Option<Entry>> {
        Ok((table.find(&self.original)?).filter(|it| it.reply == self.reply && is_open(it)))
    }
}

async fn silent_among(sockets: HashSet<L4Addr>) -> HashSet<L4Addr> {
    let ask = |it| async move { (probe::answers(it).await == Some(false)).then_some(it) };
    let probes = stream::iter(sockets)
        .map(ask)
        .buffer_unordered(probe::MOST_AT_ONCE / 2);
    probes.filter_map(ready).collect().await
}

/// The backends that ignore the probe, but for those whose connections are only idle.
async fn suspects(maps: &Maps, all: &mut All) -> Result<HashSet<L4Addr>> {
    let homes = all.values().filter_map(Departed::home);
    let silent = silent_among(all.keys().copied().chain(homes).collect()).await;
    let (mut table, mut suspects) = (Conntrack::open()?, HashSet::new());
    for (backend, departed) in all.iter_mut().filter(|it| silent.contains(it.0)) {
        let mut is_suspect = departed.home().is_some_and(|it| silent.contains(&it));
        for it in departed.connections.iter_mut().flatten() {
            is_suspect |=
                it.has_stirred(&mut table)? || it.awaits_acknowledgment(maps, &mut table)?;
        }
        suspects.extend(is_suspect.then_some(*backend));
    }
    Ok(suspects)
}

/// A backend is dead if it ignores the probe, owes an acknowledgment, and sends nothing to anybody
/// for three seconds. A policy may bar the probe, so a connection that is only idle proves nothing.
async fn reset_the_dead(maps: &Maps, all: &mut All) -> Result<()> {
    let silent = suspects(maps, all).await?;
    if silent.is_empty() {
        return Ok(());
    }
    let suspects = || all.iter().filter(|(backend, _)| silent.contains(backend));
    let entries = || suspects().flat_map(|(_, it)| it.connections());
    let ports = entries().map(|it| it.original.destination_port).collect();
    let mut table = Table::temporary(TABLE, &contents(&silent, &ports))?;
    let (mut conntrack, mut owing) = (Conntrack::open()?, HashSet::new());
    for entry in entries() {
        if entry.awaits_acknowledgment(maps, &mut conntrack)? {
            owing.insert(entry.reply.from());
        }
        leave_fast_path(maps, entry)?;
    }
    // What is sent at the start may only acknowledge, and what is sent at the end has no answer yet.
    sleep(Duration::from_millis(500)).await;
    let early = Traffic::Asked.read(&mut table)?;
    sleep(Duration::from_millis(1500)).await;
    let asked = Traffic::Asked.read(&mut table)?;
    let with_homes = suspects().filter_map(|(backend, it)| Some([*backend, it.home()?]));
    let probes = silent_among(with_homes.flatten().collect());
    let (still_silent, ()) = tokio::join!(probes, sleep(Duration::from_secs(1)));
    let heard = Traffic::Heard.read(&mut table)?;

    let mut dead = Vec::new();
    for (backend, departed) in suspects() {
        let was_asked = asked.get(backend) > early.get(backend);
        let mut is_heard = heard.contains_key(backend);
        for entry in departed.connections() {
            is_heard = is_heard || entry.is_heard_by_the_programs(maps)?;
        }
        let is_cut_off = (departed.home())
            .is_some_and(|home| still_silent.is_superset(&[home, *backend].into()));
        if is_heard || !(was_asked || owing.contains(backend) || is_cut_off) {
            continue;
        }
        let mut count = 0;
        for entry in (departed.connections()).filter(|it| it.home.is_none() || is_cut_off) {
            count += u32::from(reset(maps, &mut conntrack, entry)?);
            tokio::task::coop::consume_budget().await;
        }
        info!("reset {count} connections to {backend}, which has left and does not answer");
        dead.push(*backend);
    }
    all.retain(|backend, _| !dead.contains(backend));
    Ok(())
}

fn contents(backends: &HashSet<L4Addr>, frontend_ports: &HashSet<u16>) -> Contents {
    const BEFORE_CONNTRACK: i32 = -300;
    const AFTER_DNAT: i32 = -98;
    let mut contents = Contents::default();
    let counts = failover::watching(backends, &mut contents);
    let nudge = |&port| {
        let mark = NUDGE | u32::from(port);
        Rule::new()
            .is(Field::Priority, &mark.to_ne_bytes())
            .protocol(Protocol::TCP)
            .untracked_from(port)
    };
    let nudges = frontend_ports.iter().map(nudge).collect();
    let chains = [
        (
            "prerouting",
            Chain::filter(Hook::Prerouting, AFTER_DNAT, counts.clone()),
        ),
        ("output", Chain::filter(Hook::Output, AFTER_DNAT, counts)),
        (
            "nudges",
            Chain::filter(Hook::Output, BEFORE_CONNTRACK, nudges),
        ),
    ];
    contents
        .chains
        .extend(chains.map(|(name, chain)| (name.to_owned(), chain)));
    contents
}

fn leave_fast_path(maps: &Maps, connection: &Connection) -> Result<()> {
    maps.fast.remove(&connection.original)?;
    maps.fast.remove(&connection.reply).map(drop)
}

/// Leaves a connection alone if it has ended, or if its frontend has that backend after all.
fn reset(maps: &Maps, table: &mut Conntrack, connection: &Connection) -> Result<bool> {
    let Connection {
        original, reply, ..
    } = connection;
    if maps.keeps_flow(&original.to(), &reply.from())? {
        return Ok(false);
    }
    let was_owned = connection.is_owned(maps)? && maps.flows.remove_if(original, is_owned)?;
    match connection.entry(table)? {
        Some(entry) => table.delete(&entry).and_then(|()| table.flush())?,
        None if was_owned => {}
        None => return Ok(false),
    }
    leave_fast_path(maps, connection)?;
    if let Err(error) = nudge(original) {
        debug!(
            "{} learns of its reset when it next sends: {error:#}",
            original.from()
        );
    }
    Ok(true)
}

/// An open connection answers any SYN with an acknowledgment (RFC 5961). This takes no raw socket.
fn nudge(original: &Tuple) -> Result<()> {
    let (client, frontend) = (
        original.from().addr(),
        SocketAddr::new(original.destination.ip(), 0),
    );
    let socket = Socket::new(
        Domain::for_address(client),
        Type::STREAM.nonblocking(),
        None,
    )?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    socket.set_priority(NUDGE | u32::from(original.destination_port))?;
    socket.bind(&frontend.into())?;
    match socket.connect(&client.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ => Ok(()),
    }
}
