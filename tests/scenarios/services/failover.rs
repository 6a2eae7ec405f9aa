//! A backend that stops answering is passed over, and no other is.

mod direct_return;
mod harm;

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Connection, Frontend, Lab, Machine, Network, Outcome, Pod, Protocol, Scenario, Service, Shape,
    Stream, eventually, within,
};

use super::weights::rules_are_sound;
use crate::support::{
    kernel::{records, statistic},
    operator::scrape,
    shell,
};

const AMPLE: Duration = Duration::from_secs(40);
/// The kernel's counters of handshakes that the client has reset, and of those that it has finished.
const ABORTED: &str = "TcpExtEmbryonicRsts";
const ACCEPTED: &str = "TcpPassiveOpens";

pub fn scenarios() -> Vec<Scenario> {
    let own = vec![
        everyday(Scenario::new(dead_backend_is_passed_over_until_it_answers))
            .only(Shape::is_sluice),
        everyday(Scenario::new(
            only_a_dead_departed_backends_connections_are_reset,
        )),
        Scenario::new(query_that_is_sent_again_gets_another_backend)
            .only(Shape::is_default)
            .in_one_family(),
        long(Scenario::new(
            short_timeout_resets_no_connection_of_a_draining_backend,
        )),
        long(Scenario::new(failover_meets_its_deadlines)),
        long(Scenario::new(idle_connection_is_reset_once_it_sends)),
        long(Scenario::new(dead_agent_leaves_nobody_passed_over)),
        long(Scenario::new(barred_node_judges_by_the_other_backends)),
        long(Scenario::new(sticky_client_moves_once)),
        long(Scenario::new(flag_gives_failover_and_a_lost_route_counts)),
    ];
    [own, direct_return::scenarios(), harm::scenarios()].concat()
}

fn is_each_path(shape: Shape) -> bool {
    shape.is_sluice() && shape.network == Network::Routed
}

fn everyday(scenario: Scenario) -> Scenario {
    scenario.only(is_each_path).everyday_on(Shape::is_default)
}

fn long(scenario: Scenario) -> Scenario {
    scenario.only(is_each_path).in_one_family().long()
}

/// A client and a backend on the first node, and on the second the backend that will die.
struct Stage<'a> {
    lab: &'a Lab,
    client: Pod,
    living: Pod,
    victim: Pod,
    web: Service,
}

fn with_failover(lab: &Lab, name: &str, backends: &[&Machine]) -> Service {
    let service = lab.service(name).exposed().backends(backends);
    service.annotated("sluice/failover", "true")
}

/// The causes for which the first node passes over a Service's backends.
fn causes(lab: &Lab, service: &Service) -> Result<Vec<String>> {
    let rows = lab
        .node(0)
        .sluice_json(&format!("backends --service {}", service.name()))?;
    let rows = rows.as_array().context("no rows")?.iter();
    Ok(rows
        .filter_map(|row| Some(row["passedOver"]["cause"].as_str()?.to_owned()))
        .collect())
}

/// Has a pod ignore the first node, as a NetworkPolicy may, and these other machines.
fn bar_node(lab: &Lab, pod: &Machine, others: &[&Machine]) -> Result<()> {
    let barred = others.iter().copied().chain([&**lab.node(0)]);
    let addresses: Vec<_> = barred
        .map(|it| it.address(lab.family).to_string())
        .collect();
    let ip = lab.family.pick("ip", "ip6");
    pod.ignore(&format!("{ip} saddr {{ {} }}", addresses.join(", ")))
}

impl<'a> Stage<'a> {
    fn new(lab: &'a Lab) -> Result<Self> {
        Self::with_victim(lab, lab.add_pod("victim", 1)?)
    }

    fn with_victim(lab: &'a Lab, victim: Pod) -> Result<Self> {
        let living = lab.add_pod("living", 0)?;
        let web = lab.publish(with_failover(lab, "web", &[&living, &victim]))?;
        Ok(Self {
            lab,
            client: lab.add_pod("client", 0)?,
            living,
            victim,
            web,
        })
    }

    fn clients(&self) -> [(&Machine, SocketAddr); 3] {
        [
            (&self.client, self.web.cluster_ip()),
            (self.lab.node(0), self.web.cluster_ip()),
            (
                &self.lab.outside_client,
                self.web.at(Frontend::LoadBalancer),
            ),
        ]
    }

    /// Waits until the victim has answered the node's probe for each protocol.
    fn await_probes(&self) -> Result<()> {
        eventually("the node has probed the backend", || {
            // An agent that is held up lets the kernel finish the handshake.
            ensure!(statistic(&self.victim, ABORTED)? + statistic(&self.victim, ACCEPTED)? >= 2);
            Ok(())
        })
    }

    fn connect_to_victim(&self, (client, to): (&Machine, SocketAddr)) -> Result<Connection> {
        eventually("a connection reaches the victim", || {
            let mut connection = client.connect(to)?;
            connection.ask()?.answered_by(&self.victim)?;
            Ok(connection)
        })
    }

    /// Fails unless 98% of a client's new flows succeed from the third second on.
    fn recovers_in_time(&self, (client, to): (&Machine, SocketAddr), seconds: u32) -> Result<()> {
        thread::scope(|scope| {
            let streams = Protocol::BOTH.map(|protocol| {
                let stream = Stream {
                    to,
                    ..self.stream(protocol, seconds * 100)
                };
                (protocol, scope.spawn(move || client.stream(stream)))
            });
            for (protocol, stream) in streams {
                let requests = stream.join().expect("a stream never panics")?;
                ensure!(
                    requests.iter().any(|(_, by)| by.is_none()),
                    "none met the victim"
                );
                let late = requests.iter().filter(|(began, _)| began.as_secs() >= 2);
                let failed: Vec<_> = late.clone().filter(|(_, by)| by.is_none()).collect();
                ensure!(
                    failed.len() * 50 <= late.count(),
                    "{protocol} from {client}: {failed:?}"
                );
            }
            Ok(())
        })
    }

    fn stream(&self, protocol: Protocol, requests: u32) -> Stream {
        let (interval, patience) = (Duration::from_millis(10), Duration::from_millis(500));
        Stream {
            protocol,
            to: self.web.cluster_ip(),
            requests,
            interval,
            patience,
        }
    }

    /// Goes on asking until the victim is passed over for both protocols.
    fn await_verdicts(&self, cause: &str) -> Result<()> {
        within(AMPLE, "the victim is passed over", || {
            for protocol in Protocol::BOTH {
                let patience = Duration::from_millis(50);
                self.client.stream(Stream {
                    patience,
                    ..self.stream(protocol, 8)
                })?;
            }
            let causes = causes(self.lab, &self.web)?;
            ensure!(causes == [cause; 2], "{causes:?}");
            Ok(())
        })?;
        // The maps are written before the table.
        self.lab.settle()
    }

    fn await_return(&self, limit: Duration) -> Result<()> {
        within(limit, "the victim gets flows again", || {
            for (client, to) in self.clients() {
                for protocol in Protocol::BOTH {
                    let counts = client.spread(protocol, to, 8)?;
                    ensure!(counts.contains_key("victim"), "{client}: {counts:?}");
                }
            }
            Ok(())
        })
    }
}

fn dead_backend_is_passed_over_until_it_answers(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    it.await_probes()?;
    let mut held = it.connect_to_victim(it.clients()[0])?;
    it.victim.ignore("tcp flags syn")?;
    // About half of these meet it first.
    let connects = it.client.stream(Stream {
        patience: AMPLE,
        ..it.stream(Protocol::Tcp, 25)
    })?;
    ensure!(
        connects
            .iter()
            .all(|(_, by)| by.as_deref() == Some("living")),
        "{connects:?}"
    );
    held.ask()?.answered_by(&it.victim)?;

    it.victim.fall_silent()?;
    it.await_verdicts("probe_unanswered")?;
    for (client, to) in it.clients() {
        (0..25).try_for_each(|_| client.reaches(to, &it.living))?;
    }
    let victim = it.victim.endpoint(lab.family);
    let series = format!(
        r#"{{service_port="default/web:udp",backend="{victim}",cause="probe_unanswered"}} "#
    );
    eventually("the metric shows it", || {
        scrape(lab)?.find(&series).context("it is missing")
    })?;
    for (command, text) in [
        (
            "explain web:80",
            "is excluded: it does not answer, and is passed over (probe_unanswered since 2",
        ),
        (
            "trace --count 1 --service web",
            &format!("default/web:tcp TCP {victim} probe_unanswered since 2"),
        ),
    ] {
        shell::run(lab, &format!("sluice {command} --protocol tcp"))?.says(text)?;
    }
    rules_are_sound(lab)?;

    it.victim.answer_again()?;
    within(AMPLE, "nobody is passed over", || {
        ensure!(!scrape(lab)?.contains("probe_unanswered"));
        Ok(())
    })?;
    ensure!(
        statistic(&it.victim, ABORTED)? > 0,
        "the backend's program has seen every probe"
    );
    it.await_return(AMPLE)
}

/// Such a flow reuses a verdict, so conntrack gets it only after failover has swept.
fn query_that_is_sent_again_gets_another_backend(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    let to = it.web.cluster_ip();
    it.await_probes()?;
    eventually("flows reuse verdicts", || {
        it.client.stream(it.stream(Protocol::Udp, 20))?;
        ensure!(lab.node(0).counter("flows_reused")? > 0);
        Ok(())
    })?;
    // A verdict is then about to be earned anew, and so outlasts the backend by most of a second.
    thread::sleep(Duration::from_secs(1));
    it.client.stream(it.stream(Protocol::Udp, 10))?;
    it.victim.fall_silent()?;
    let ask = |_| {
        let socket = it.client.udp(lab.family)?;
        socket.send(to)?;
        thread::sleep(Duration::from_millis(10));
        anyhow::Ok(socket)
    };
    let sockets = (0..100).map(ask).collect::<Result<Vec<_>>>()?;
    it.await_verdicts("probe_unanswered")?;
    eventually("conntrack has every flow", || {
        ensure!(
            records(lab.node(0))?
                .iter()
                .all(|(_, it)| !it.reply.sent.is_empty())
        );
        Ok(())
    })?;
    for socket in sockets {
        socket.ask(to)?.answered_by(&it.living)?;
    }
    Ok(())
}

fn only_a_dead_departed_backends_connections_are_reset(lab: &Lab) -> Result<()> {
    let (it, draining) = (Stage::new(lab)?, lab.add_pod("draining", 1)?);
    it.await_probes()?;
    // Its probe fails too, so only its answers tell it from a dead one.
    bar_node(lab, &draining, &[])?;
    let other = lab.publish(with_failover(lab, "other", &[&draining]))?;
    let mut drains = it.client.connect(other.cluster_ip())?;
    let doomed = it.clients().map(|client| it.connect_to_victim(client));
    it.victim.fall_silent()?;
    for connection in doomed.iter().flatten() {
        connection.send("who")?;
    }
    lab.apply(&other.backends(&[&it.living]))?;
    lab.apply(&it.web.clone().backends(&[&it.living]))?;
    within(AMPLE, "the agent has reset the connections", || {
        drains.ask()?.answered_by(&draining)?;
        let line = format!("connections to {}", it.victim.endpoint(lab.family));
        lab.node(0)
            .agent
            .log()
            .find(&line)
            .context("it has not said so")
    })?;
    for (connection, (client, _)) in doomed.into_iter().zip(it.clients()) {
        let outcome = connection?.receive()?;
        ensure!(outcome == Outcome::Broken, "{client}: {outcome}");
    }
    drains.ask()?.answered_by(&draining).map(drop)
}

fn failover_meets_its_deadlines(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    it.await_probes()?;
    // The first outage precedes all use, and lasts until the probes are at their rarest.
    for (client, seconds) in it.clients().into_iter().zip([12, 4, 4]) {
        it.victim.fall_silent()?;
        it.recovers_in_time(client, seconds)?;
        it.victim.answer_again()?;
        it.await_return(Duration::from_secs(10))?;
    }

    let mut connection = eventually("a connection reaches the victim", || {
        let mut connection = it.client.connect(it.web.cluster_ip())?;
        connection
            .download(5 << 20)?
            .answered_by(&it.victim)
            .map(|_| connection)
    })?;
    it.victim.fall_silent()?;
    is_reset_in_time(&mut connection, || {
        lab.apply(&it.web.clone().terminating(false))
    })
}

/// While it is idle, no rule looks at any packet for its sake.
fn idle_connection_is_reset_once_it_sends(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    let mut connection = it.connect_to_victim(it.clients()[0])?;
    connection.download(5 << 20)?.answered_by(&it.victim)?;
    it.victim.fall_silent()?;
    lab.apply(&it.web.clone().backends(&[&it.living]))?;
    await_a_look_at_the_departed(lab)?;
    is_reset_in_time(&mut connection, || Ok(()))
}

/// Conntrack shortens it also when it is the client that owes an acknowledgment.
fn short_timeout_resets_no_connection_of_a_draining_backend(lab: &Lab) -> Result<()> {
    let it = Stage::new(lab)?;
    let mut connection = it.connect_to_victim(it.clients()[0])?;
    bar_node(lab, &it.victim, &[])?;
    let frontend = it.web.cluster_ip().ip();
    eventually("the connection is idle", || {
        let sockets = it.victim.run("ss --tcp --info")?;
        ensure!(!sockets.contains("unacked"), "{sockets}");
        Ok(())
    })?;
    (lab.node(0)).run(&format!(
        "conntrack -U -p tcp --orig-dst {frontend} --timeout 200"
    ))?;
    lab.apply(&it.web.clone().backends(&[&it.living]))?;
    await_a_look_at_the_departed(lab)?;
    connection.ask()?.answered_by(&it.victim).map(drop)
}

fn await_a_look_at_the_departed(lab: &Lab) -> Result<()> {
    let is_watched = || anyhow::Ok(lab.node(0).run("nft list tables")?.contains("departed"));
    eventually("the agent looks", || {
        is_watched()?.then_some(()).context("it does not")
    })?;
    let mut watched_at = Instant::now();
    within(AMPLE, "the agent has stopped looking", || {
        if is_watched()? {
            watched_at = Instant::now();
        }
        ensure!(watched_at.elapsed().as_secs() >= 8);
        Ok(())
    })
}

/// Sends something, and counts from the end of `then`.
fn is_reset_in_time(connection: &mut Connection, then: impl FnOnce() -> Result<()>) -> Result<()> {
    connection.send("who")?;
    then()?;
    let start = Instant::now();
    eventually("it is reset", || connection.receive()?.is(&Outcome::Broken))?;
    ensure!(start.elapsed().as_secs() < 10, "{:?}", start.elapsed());
    Ok(())
}

fn dead_agent_leaves_nobody_passed_over(lab: &Lab) -> Result<()> {
    let mut it = Stage::new(lab)?;
    it.web = lab.publish(it.web.annotated("sluice/algorithm", "maglev"))?;
    it.await_probes()?;
    it.victim.fall_silent()?;
    it.await_verdicts("probe_unanswered")?;
    lab.node(0).agent.kill()?;
    it.victim.answer_again()?;
    it.await_return(AMPLE)?;
    ensure!(causes(lab, &it.web)?.is_empty());
    Ok(())
}

fn barred_node_judges_by_the_other_backends(lab: &Lab) -> Result<()> {
    let victim = lab.add_pod("victim", 1)?;
    bar_node(lab, &victim, &[])?;
    let it = Stage::with_victim(lab, victim)?;
    it.client.spread(Protocol::Udp, it.web.cluster_ip(), 30)?;
    it.victim.fall_silent()?;
    it.await_verdicts("only_others_answer")?;
    it.victim.answer_again()?;
    bar_node(lab, &it.victim, &[])?;
    within(AMPLE, "the victim gets flows again", || {
        it.client
            .dial(Protocol::Tcp, it.web.cluster_ip())?
            .answered_by(&it.victim)
            .map(drop)
    })
}

fn sticky_client_moves_once(lab: &Lab) -> Result<()> {
    let mut it = Stage::new(lab)?;
    let sticky = it.web.with("sessionAffinity", "ClientIP");
    it.web = lab.publish(sticky.backends(&[&it.victim]))?;
    // The table looks for a client among the backends in the order of their addresses.
    it.living = lab.add_pod("later", 1)?;
    it.await_probes()?;
    it.client.reaches(it.web.cluster_ip(), &it.victim)?;
    it.web = lab.publish(it.web.backends(&[&it.living, &it.victim]))?;
    it.client.reaches(it.web.cluster_ip(), &it.victim)?;
    it.victim.fall_silent()?;
    it.await_verdicts("probe_unanswered")?;
    it.client.reaches(it.web.cluster_ip(), &it.living)?;
    rules_are_sound(lab)?;
    it.victim.answer_again()?;
    within(AMPLE, "nobody is passed over", || {
        ensure!(causes(lab, &it.web)?.is_empty());
        lab.settle()
    })?;
    (0..20).try_for_each(|_| it.client.reaches(it.web.cluster_ip(), &it.living))
}

/// No flow to the victim gets as far as conntrack's table.
fn flag_gives_failover_and_a_lost_route_counts(lab: &Lab) -> Result<()> {
    let (node, victim) = (lab.node(0), lab.add_pod("victim", 1)?);
    node.agent.stop()?;
    node.agent.start_with(&["--failover"])?;
    let living = lab.add_pod("living", 0)?;
    let web = lab.publish(lab.service("web").backends(&[&living, &victim]))?;
    let client = lab.add_pod("client", 0)?;
    let it = Stage {
        lab,
        client,
        living,
        victim,
        web,
    };
    it.await_probes()?;
    let route = format!("unreachable {}", it.victim.address(lab.family));
    node.ip(&format!("route add {route}"))?;
    it.await_verdicts("probe_unanswered")?;
    (0..25).try_for_each(|_| it.client.reaches(it.web.cluster_ip(), &it.living))?;
    node.ip(&format!("route delete {route}"))?;
    node.agent.stop().map(drop)
}
