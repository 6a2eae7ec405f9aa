//! Conntrack sees few of a promoted connection's packets, and still knows what has become of it.

use std::{
    io::{ErrorKind, Write as _},
    net::{IpAddr, Shutdown, SocketAddr},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use etherparse::PacketBuilder;
use lab::{Lab, Network, Pod, Protocol, Scenario, Shape, eventually, within};
use nix::libc::IPPROTO_RAW;
use proxy_common::{
    fast::{FastEntry, Standing},
    net::Tuple,
};
use socket2::{Domain, Socket, Type};

use crate::support::{
    conntrack,
    kernel::{becomes, entries},
    operator::hasten_expiry,
    pair::{self, Pair},
};

/// More than any window that conntrack could have learnt before the promotion.
const BULK: u64 = 16 << 20;
/// In seconds, as conntrack's timeouts are.
const FIVE_MINUTES: u32 = 300;
const NEARLY_AN_HOUR: u32 = 3500;
const NEARLY_A_DAY: u32 = 86_000;

pub fn scenarios() -> Vec<Scenario> {
    let on_the_fast_path =
        |shape: Shape| shape.is_each_fast_path() && shape.proxy != lab::Proxy::SLUICE_OFF;
    let of_sluice = [
        Scenario::new(reset_ends_a_promoted_connection_in_conntrack).only(on_the_fast_path),
        Scenario::new(reset_ends_it_with_the_agent_down).only(Shape::is_default),
        Scenario::new(reset_ends_it_after_three_gibibytes)
            .only(Shape::is_default)
            .long(),
        Scenario::new(vanished_client_gets_minutes_and_an_idle_one_its_day)
            .only(on_the_fast_path)
            .everyday_on(Shape::is_default),
        Scenario::new(stray_reset_ends_no_promoted_connection).only(on_the_fast_path),
        Scenario::new(half_closed_connection_has_its_hour).only(Shape::is_default),
        Scenario::new(reused_port_faces_the_firewall)
            .only(Shape::is_default)
            .spoils_cluster(),
    ];
    let of_kube_proxy = [
        Scenario::new(reset_ends_a_promoted_connection_in_conntrack),
        Scenario::new(vanished_client_gets_minutes_and_an_idle_one_its_day),
        Scenario::new(half_closed_connection_has_its_hour),
        Scenario::new(reused_port_faces_the_firewall).spoils_cluster(),
    ];
    let as_reference = |it: Scenario| {
        it.only(|shape| shape.network == Network::Routed && !shape.is_sluice())
            .long()
    };
    [
        &of_sluice.map(Scenario::on_manifests)[..],
        &of_kube_proxy.map(as_reference),
    ]
    .concat()
}

struct Stage<'a> {
    lab: &'a Lab,
    client: Pod,
    backend: Pod,
    to: SocketAddr,
}

/// What conntrack says of a connection.
#[derive(Debug)]
struct Tracked {
    is_established: bool,
    timeout: u32,
}

impl<'a> Stage<'a> {
    fn new(lab: &'a Lab) -> Result<Self> {
        let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
        let web = lab.service("web").backends(&[&backend]);
        pair::apply(lab, &web)?;
        lab.settle()?;
        Ok(Self {
            lab,
            client,
            backend,
            to: web.cluster_ip(),
        })
    }

    /// A connection that conntrack has. Under Sluice, it has missed the last megabytes.
    fn promoted(&self) -> Result<Pair> {
        const EXCHANGES: u64 = 50;
        let pair = Pair::open(&self.client, Protocol::Tcp, self.to, &self.backend)?;
        if !self.lab.shape.is_sluice() {
            pair.pour(BULK)?;
            return eventually("conntrack is sure", || self.is_alive(&pair)).map(|()| pair);
        }
        let (carried, port) = (
            || self.lab.node(0).counter("shortcut_tc"),
            pair.client_address()?.port(),
        );
        eventually("the fast path carries both directions", || {
            let before = carried()?;
            for _ in 0..EXCHANGES {
                pair.exchange()?;
                thread::sleep(Duration::from_millis(1));
            }
            let packets = carried()? - before;
            ensure!(packets >= 2 * EXCHANGES, "it carried {packets} packets");
            // A longer segment than any before takes the connection back to the kernel path.
            let promoted = self.cached(port)?;
            pair.pour(BULK)?;
            let poured = self.cached(port)?;
            let has_stayed = [promoted, poured].map(|it| it.standing) == [Standing::PROMOTED; 2]
                && promoted.moved_at == poured.moved_at;
            ensure!(has_stayed, "it has not stayed promoted");
            Ok(())
        })?;
        eventually("conntrack is told", || self.is_alive(&pair)).map(|()| pair)
    }

    /// The same, where only one end has sent data, and so little that conntrack can follow again.
    fn promoted_by(&self, speaker: End) -> Result<Pair> {
        let pair = Pair::open(&self.client, Protocol::Tcp, self.to, &self.backend)?;
        let port = pair.client_address()?.port();
        eventually("it is promoted", || {
            let is_promoted = |it: FastEntry| it.standing == Standing::PROMOTED;
            let was_promoted =
                !self.lab.shape.is_sluice() || self.cached(port).is_ok_and(is_promoted);
            (0..100).try_for_each(|_| speaker.speak(&pair))?;
            ensure!(was_promoted, "it is not");
            Ok(())
        })?;
        Ok(pair)
    }

    fn cached(&self, port: u16) -> Result<FastEntry> {
        let mut all = entries::<Tuple, FastEntry>(self.lab.node(0), "fast")?.into_iter();
        let client = self.client.address(self.lab.family);
        let found =
            all.find(|(key, _)| key.source.ip() == client && key.from().addr().port() == port);
        Ok(found.context("the fast path has no entry")?.1)
    }

    fn tracked(&self, port: u16) -> Result<Option<Tracked>> {
        let ports = format!("sport={port} dport={} ", self.to.port());
        let all = conntrack::entries(self.lab, Protocol::Tcp, self.to)?;
        let parse = |line: &String| {
            let timeout = line.split_whitespace().nth(2).context("no timeout")?;
            Ok(Tracked {
                is_established: line.contains("ESTABLISHED"),
                timeout: timeout.parse()?,
            })
        };
        (all.iter().find(|line| line.contains(&ports)).map(parse)).transpose()
    }

    fn is_alive(&self, pair: &Pair) -> Result<()> {
        let found = self.tracked(pair.client_address()?.port())?;
        let has_its_day = |it: &Tracked| it.is_established && it.timeout > NEARLY_A_DAY;
        ensure!(
            found.as_ref().is_some_and(has_its_day),
            "a live connection has {found:?}"
        );
        Ok(())
    }

    /// Has one end reset the connection, and conntrack keep it for no more than its last seconds.
    fn reset(&self, pair: Pair, end: End) -> Result<()> {
        let port = pair.client_address()?.port();
        let (resetting, _other) = match end {
            End::Client => (pair.client, pair.backend),
            End::Backend => (pair.backend, pair.client),
        };
        resetting.set_linger(Some(Duration::ZERO))?;
        drop(resetting);
        eventually(&format!("conntrack heeds the {end:?}'s reset"), || {
            let found = self.tracked(port)?;
            let is_closed = |it: &Tracked| !it.is_established && it.timeout <= 10;
            ensure!(found.as_ref().is_none_or(is_closed), "it has {found:?}");
            Ok(())
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum End {
    Client,
    Backend,
}

impl End {
    /// Its own socket first.
    fn sockets(self, pair: &Pair) -> [&Socket; 2] {
        match self {
            Self::Client => [&pair.client, &pair.backend],
            Self::Backend => [&pair.backend, &pair.client],
        }
    }

    fn speak(self, pair: &Pair) -> Result<()> {
        let [own, other] = self.sockets(pair);
        pair::say(own, other)
    }
}

const ENDS: [End; 2] = [End::Client, End::Backend];

fn reset_ends_a_promoted_connection_in_conntrack(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    (ENDS.into_iter()).try_for_each(|end| stage.reset(stage.promoted()?, end))
}

fn reset_ends_it_with_the_agent_down(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    let pairs = [stage.promoted()?, stage.promoted()?];
    lab.node(0).agent.kill()?;
    pairs.into_iter().zip(ENDS).try_for_each(|(pair, end)| {
        pair.pour(BULK)?;
        stage.reset(pair, end)
    })
}

/// After 2 GiB, a sequence number seems to lie before the last one that conntrack saw.
fn reset_ends_it_after_three_gibibytes(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    ENDS.into_iter().try_for_each(|end| {
        let pair = stage.promoted()?;
        pair.pour(3 << 30)?;
        stage.reset(pair, end)
    })
}

fn vanished_client_gets_minutes_and_an_idle_one_its_day(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    let (idle, vanished) = (stage.promoted()?, stage.promoted()?);
    let port = vanished.client_address()?.port();
    let iptables = lab.family.iptables();
    (stage.client).run(&format!(
        "{iptables} -A INPUT -p tcp --dport {port} -j DROP"
    ))?;
    // Retransmissions could reach conntrack, so the backend vanishes too, after one segment.
    (&vanished.backend).write_all(b"anybody there?")?;
    (stage.backend).run(&format!(
        "{iptables} -A OUTPUT -p tcp --dport {port} -j DROP"
    ))?;

    within(Duration::from_secs(30), "the timeout is cut", || {
        hasten_expiry(lab)?;
        let found = stage.tracked(port)?.context("the entry has gone early")?;
        ensure!(found.timeout <= FIVE_MINUTES, "it has {found:?}");
        Ok(())
    })?;
    // This one fell silent first, so the sweeper has judged it too.
    hasten_expiry(lab)?;
    stage.is_alive(&idle)?;
    idle.exchange()
}

/// Conntrack gives only minutes to a connection in which it thinks that data is unacknowledged.
fn half_closed_connection_has_its_hour(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    for [closing, other] in [ENDS, [End::Backend, End::Client]] {
        for speaker in [None, Some(closing), Some(other)] {
            let pair = speaker.map_or_else(|| stage.promoted(), |it| stage.promoted_by(it))?;
            let port = pair.client_address()?.port();
            let has_its_hour = |when| {
                let what = format!(
                    "{when}, the {closing:?}'s half-close has its hour ({speaker:?} spoke)"
                );
                eventually(&what, || {
                    let found = stage.tracked(port)?.context("the entry has gone")?;
                    ensure!(
                        !found.is_established && found.timeout > NEARLY_AN_HOUR,
                        "{found:?}"
                    );
                    Ok(())
                })
            };
            let [own, peers] = closing.sockets(&pair);
            // After a delayed acknowledgment the FIN is sent twice, which conntrack takes for both.
            peers.set_tcp_quickack(true)?;
            own.shutdown(Shutdown::Write)?;
            has_its_hour("at once")?;
            (0..100).try_for_each(|_| other.speak(&pair))?;
            has_its_hour("after more data")?;
        }
    }
    Ok(())
}

fn stray_reset_ends_no_promoted_connection(lab: &Lab) -> Result<()> {
    let stage = Stage::new(lab)?;
    let (pair, to) = (stage.promoted()?, stage.to);
    let from = pair.client_address()?;
    let strays = || lab.node(0).counter("stray_reset");
    let (before, next) = (strays()?, stage.cached(from.port())?.end);
    let kind = Some(IPPROTO_RAW.into());
    let raw =
        (stage.client).enter(|| Ok(Socket::new(Domain::for_address(to), Type::RAW, kind)?))?;
    for distance in [1 << 30, 2 << 30, 3 << 30] {
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(from.octets(), to.octets(), 64)
            }
            _ => anyhow::bail!("{from} and {to} are of two families"),
        };
        let (tcp, mut packet) = (
            ip.tcp(from.port(), to.port(), next.wrapping_add(distance), 0),
            Vec::new(),
        );
        tcp.rst().write(&mut packet, &[])?;
        raw.send_to(&packet, &SocketAddr::new(to.ip(), 0).into())?;
    }
    becomes("the count of stray resets", &(before + 3), strays)?;
    stage.is_alive(&pair)?;
    pair.pour(BULK)
}

fn reused_port_faces_the_firewall(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    // As a NetworkPolicy does, it judges new flows only. Its refusal differs from a closed port's.
    let rule = format!(
        "FORWARD -p tcp --dport {} -m conntrack --ctstate NEW -j REJECT --reject-with {}",
        pair::PORT,
        lab.family
            .pick("icmp-admin-prohibited", "icmp6-adm-prohibited"),
    );
    let iptables = |verb| node.run(&format!("{} {verb} {rule}", lab.family.iptables()));
    for (end, seconds) in [(End::Client, "10"), (End::Backend, "1")] {
        // The fast path trusts its entry only for seconds.
        let pair = stage.promoted()?;
        iptables("-A")?;
        node.sysctl(&[("net/netfilter/nf_conntrack_tcp_timeout_close", seconds)])?;
        let from = pair.client_address()?;
        pair.exchange()?;
        stage.reset(pair, end)?;
        // With any proxy, conntrack lets only the end that has reset reopen an entry.
        if let End::Backend = end {
            becomes("the entry's end", &true, || {
                Ok(stage.tracked(from.port())?.is_none())
            })?;
        }
        let socket = pair::bound(&stage.client, Protocol::Tcp, from)?;
        let outcome = socket.connect_timeout(&stage.to.into(), Duration::from_secs(5));
        let barred = lab
            .family
            .pick(ErrorKind::HostUnreachable, ErrorKind::PermissionDenied);
        ensure!(
            outcome.as_ref().is_err_and(|error| error.kind() == barred),
            "after the {end:?}'s reset, a new connection from its port gave {outcome:?}"
        );
        iptables("-D")?;
    }
    Ok(())
}
