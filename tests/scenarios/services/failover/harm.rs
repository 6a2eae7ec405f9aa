//! Failover takes no healthy backend away.

use std::{
    net::{SocketAddr, UdpSocket},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Protocol, Scenario, Service, Stream, TARGET_PORT, within,
};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{AMPLE, Stage, bar_node, everyday, long, rules_are_sound, with_failover};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        everyday(Scenario::new(unanswered_flows_alone_take_no_backend_away)),
        everyday(Scenario::new(another_services_answers_are_no_evidence)),
        everyday(Scenario::new(last_backend_of_a_set_is_never_passed_over)),
        everyday(Scenario::new(sampling_leaves_no_mark)),
        long(Scenario::new(slow_backends_keep_their_flows)),
        long(Scenario::new(client_barred_from_one_backend_is_no_witness)),
        long(Scenario::new(barred_flood_hides_no_answers)),
    ]
}

/// Goes on asking. A backend that dies meanwhile shows when the agent has had time to judge.
fn only_the_victim_is_passed_over(it: &Stage<'_>, ask: impl Fn() -> Result<()>) -> Result<()> {
    let (lab, victim) = (it.lab, it.victim.endpoint(it.lab.family));
    let logged = lab.node(0).agent.log().len();
    it.await_probes()?;
    ask()?;
    it.victim.fall_silent()?;
    let log = within(AMPLE, "the dead backend is passed over", || {
        ask()?;
        it.client.udp(lab.family)?.send(it.web.cluster_ip())?;
        let log = lab.node(0).agent.log().split_off(logged);
        ensure!(log.contains(&format!("passing over backend {victim}")));
        Ok(log)
    })?;
    let mut verdicts = log.lines().filter(|line| line.contains("passing over"));
    ensure!(verdicts.all(|line| line.contains("default/web:")), "{log}");
    Ok(())
}

/// Sends SYNs in the name of addresses that nobody in the lab has.
fn forge_syns(lab: &Lab, to: SocketAddr) -> Result<()> {
    lab.outside_client.enter(|| {
        for host in 1..20 {
            let source = match lab.family {
                Family::V4 => SocketAddr::from(([100, 64, 7, host], 0)),
                Family::V6 => SocketAddr::from(([0xfd99, 0, 0, 0, 0, 0, 7, host.into()], 0)),
            };
            let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
            setsockopt(&socket, sockopt::IpTransparent, &true)?;
            socket.bind(&source.into())?;
            let error = socket
                .connect(&to.into())
                .err()
                .and_then(|it| it.raw_os_error());
            ensure!(error == Some(nix::libc::EINPROGRESS), "{error:?}");
        }
        Ok(())
    })
}

fn unanswered_flows_alone_take_no_backend_away(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    let (mute, closed, idle) = (
        lab.add_pod("mute", 1)?,
        lab.add_pod("closed", 1)?,
        lab.add_pod("idle", 0)?,
    );
    let (ip, client) = (lab.family.pick("ip", "ip6"), it.client.address(lab.family));
    // One never answers UDP. The others bar this client, and one of them bars the node too.
    mute.ignore("meta l4proto udp")?;
    idle.ignore(&format!("{ip} saddr {client}"))?;
    closed.fall_silent()?;
    let one_way = lab.publish(with_failover(lab, "one-way", &[&it.living, &mute]))?;
    let barred = lab.publish(with_failover(lab, "barred", &[&idle, &closed]))?;
    let ask = || {
        let glance = |protocol, service: &Service| Stream {
            to: service.cluster_ip(),
            interval: Duration::ZERO,
            patience: Duration::from_millis(20),
            ..it.stream(protocol, 8)
        };
        it.client.stream(glance(Protocol::Udp, &one_way))?;
        it.client.stream(glance(Protocol::Tcp, &barred))?;
        forge_syns(lab, one_way.at(Frontend::LoadBalancer))
    };
    (0..4).try_for_each(|_| ask())?;
    only_the_victim_is_passed_over(&it, ask)
}

fn in_turn(lab: &Lab, name: &str, backends: &[&Machine]) -> Result<Service> {
    lab.publish(with_failover(lab, name, backends).annotated("sluice/algorithm", "round-robin"))
}

fn another_services_answers_are_no_evidence(lab: &Lab) -> Result<()> {
    let (it, closed) = (Stage::new(lab)?, lab.add_pod("closed", 1)?);
    bar_node(lab, &closed, &[&it.client])?;
    let quiet = in_turn(lab, "quiet", &[&it.living, &closed])?;
    let busy = lab.publish(with_failover(lab, "busy", &[&it.living]))?;
    for _ in 0..2 {
        drop(it.client.glance(Protocol::Tcp, quiet.cluster_ip())?);
    }
    only_the_victim_is_passed_over(&it, || {
        let to = busy.cluster_ip();
        (it.client.stream(Stream {
            to,
            ..it.stream(Protocol::Tcp, 10)
        }))
        .map(drop)
    })
}

fn last_backend_of_a_set_is_never_passed_over(lab: &Lab) -> Result<()> {
    let it = Stage::with_victim(lab, lab.add_pod("victim", 0)?)?;
    let (far, witness) = (lab.add_pod("far", 1)?, lab.add_pod("witness", 0)?);
    let lone = lab.publish(with_failover(lab, "lone", &[&it.victim]))?;
    let local = with_failover(lab, "local", &[&it.victim, &far]);
    let local = lab.publish(local.with("internalTrafficPolicy", "Local"))?;
    it.await_probes()?;
    // The witness's first answer in each protocol shows where flows go, and ends that verdict.
    let (ip, spared) = (lab.family.pick("ip", "ip6"), witness.address(lab.family));
    (it.victim).ignore(&format!(
        "meta l4proto {{ tcp, udp }} {ip} saddr != {spared}"
    ))?;
    it.await_verdicts("probe_unanswered")?;
    for (protocol, service) in Protocol::BOTH.into_iter().zip([lone, local]) {
        (witness.dial(protocol, service.cluster_ip())?).answered_by(&it.victim)?;
    }
    Ok(())
}

/// The Service mark leads a packet to the sampling. No firewall and no routing rule may see it.
fn sampling_leaves_no_mark(lab: &Lab) -> Result<()> {
    let (it, node) = (Stage::new(lab)?, lab.node(0));
    let same = with_failover(lab, "same", &[&it.victim]).on_port(TARGET_PORT);
    let mut object = same.object();
    object["spec"]["externalIPs"] = json!([it.victim.address(lab.family)]);
    lab.apply_object(&same.slice(lab.family))?;
    lab.apply_object(&object)?;
    lab.settle()?;
    let table = "table inet marks {
        chain own { type route hook output priority mangle; th dport 80 meta mark set 1; }
        chain out { type filter hook postrouting priority 0; meta mark & 0x8000 != 0 drop; }
    }";
    node.output(Command::new("nft").args(["-f", "-"]), table)?;
    let ip = lab.family.pick("ip -4", "ip -6");
    node.run(&format!("{ip} rule add fwmark 0x8000/0x8000 prohibit"))?;
    for (client, to) in it.clients() {
        Protocol::BOTH
            .into_iter()
            .try_for_each(|it| client.ask(it, to).map(drop))?;
    }
    (it.client).reaches(it.victim.endpoint(lab.family), &it.victim)?;
    rules_are_sound(lab)?;
    node.run(&format!("{ip} rule delete fwmark 0x8000/0x8000"))?;
    node.run("nft delete table inet marks").map(drop)
}

fn passes_nobody_over(lab: &Lab, during: impl FnOnce() -> Result<()>) -> Result<()> {
    let logged = lab.node(0).agent.log().len();
    during()?;
    let log = lab.node(0).agent.log().split_off(logged);
    ensure!(!log.contains("passing over"), "{log}");
    Ok(())
}

/// A quick backend, and three that take one, two and three seconds. All bar the node's probe.
fn slow_backends_keep_their_flows(lab: &Lab) -> Result<()> {
    const PORT: u16 = 9000;
    const EACH: u32 = 150;
    let client = lab.add_pod("client", 0)?;
    let start = |seconds| {
        let pod = lab.add_pod(&format!("slow-{seconds}"), 1)?;
        bar_node(lab, &pod, &[])?;
        let socket = pod.enter(|| Ok(UdpSocket::bind((pod.address(lab.family), PORT))?))?;
        socket.set_read_timeout(Some(Duration::from_secs(4)))?;
        Ok((pod, socket, Duration::from_secs(seconds)))
    };
    let backends = (0..4).map(start).collect::<Result<Vec<_>>>()?;
    let pods: Vec<&Machine> = backends.iter().map(|it| &*it.0).collect();
    let web = with_failover(lab, "web", &pods);
    let mut slice = web.slice(lab.family);
    slice["ports"][1]["port"] = PORT.into();
    lab.apply_object(&slice)?;
    lab.apply_object(&web.object())?;
    lab.settle()?;
    passes_nobody_over(lab, || {
        let requests = thread::scope(|scope| {
            for (pod, socket, delay) in &backends {
                scope.spawn(move || {
                    while let Ok((_, peer)) = socket.recv_from(&mut []) {
                        scope.spawn(move || {
                            thread::sleep(*delay);
                            socket.send_to(format!("{} {peer}", pod.name()).as_bytes(), peer)
                        });
                    }
                });
            }
            client.stream(Stream {
                protocol: Protocol::Udp,
                to: web.cluster_ip(),
                requests: 4 * EACH,
                interval: Duration::from_millis(10),
                patience: Duration::from_secs(10),
            })
        })?;
        let lost = requests.iter().filter(|(_, by)| by.is_none()).count();
        ensure!(lost == 0, "{lost} queries had no answer");
        Ok(())
    })
}

fn client_barred_from_one_backend_is_no_witness(lab: &Lab) -> Result<()> {
    let (it, canary) = (Stage::new(lab)?, lab.add_pod("canary", 1)?);
    bar_node(lab, &canary, &[&it.client])?;
    let to = in_turn(lab, "mixed", &[&it.living, &canary])?.cluster_ip();
    let counts = lab.add_pod("welcome", 0)?.spread(Protocol::Tcp, to, 4)?;
    ensure!(counts.contains_key("canary"), "{counts:?}");
    passes_nobody_over(lab, || {
        (it.client.stream(Stream {
            to,
            ..it.stream(Protocol::Tcp, 400)
        }))
        .map(drop)
    })
}

/// The node has learnt to believe its probe, which a new policy bars along with a busy client.
fn barred_flood_hides_no_answers(lab: &Lab) -> Result<()> {
    let (it, barred) = (Stage::new(lab)?, lab.add_pod("barred", 0)?);
    it.await_probes()?;
    bar_node(lab, &it.victim, &[&barred])?;
    let interval = Duration::from_millis(40);
    let stream = Stream {
        interval,
        ..it.stream(Protocol::Udp, 100)
    };
    passes_nobody_over(lab, || {
        thread::scope(|scope| {
            let welcome = scope.spawn(|| it.client.stream(stream));
            while !welcome.is_finished() {
                barred.udp(lab.family)?.send(it.web.cluster_ip())?;
                thread::sleep(Duration::from_micros(200));
            }
            welcome.join().expect("a stream never panics").map(drop)
        })
    })
}
