//! The CPU time that failover adds to a new connection.
//!
//! One thread connects, accepts and resets. On veths the kernel does all its work on that thread.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::Result;
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use lab::{Cluster, Family, Machine, Network, Proxy, Service, Source};
use nix::time::ClockId;
use socket2::SockRef;

const PORT: u16 = 9000;
const CONNECTIONS: u32 = 100;
/// Each Service has so many turns in a row with the other, and its median turn counts.
const TURNS: usize = 9;
/// The values of `sluice/failover`. The second is the control, which shows the noise.
const LANES: [bool; 3] = [false, false, true];

pub fn measure(rounds: u32) -> Result<Table> {
    let mut table = Table::new();
    let headings = [
        "Fast path",
        "No failover on the node",
        "The same again",
        "With failover",
        "Beside such a Service",
    ];
    table.load_style(ASCII_MARKDOWN).set_header(headings);
    for (name, proxy) in [
        ("established", Proxy::SLUICE_ESTABLISHED),
        ("policy", Proxy::SLUICE),
    ] {
        let [mut plain, again, with, beside] = race(proxy, rounds)?;
        let plain = format!("{:.1} µs", median(&mut plain));
        table.add_row([
            name.to_owned(),
            plain,
            change(again),
            change(with),
            change(beside),
        ]);
    }
    Ok(table)
}

/// Leaves the values sorted.
fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median ratio, and the range that has the true one 19 times in 20.
fn change(mut ratios: Vec<f64>) -> String {
    let (middle, count) = (median(&mut ratios), ratios.len());
    let outside = (count / 2).saturating_sub(count.isqrt());
    let [middle, low, high] =
        [middle, ratios[outside], ratios[count - 1 - outside]].map(|it| (it - 1.0) * 100.0);
    format!("{middle:+.2}% ({low:+.2} to {high:+.2})")
}

/// Each round's time with no failover, and the ratios to that of the three other cases.
fn race(proxy: Proxy, rounds: u32) -> Result<[Vec<f64>; 4]> {
    let cluster = Cluster::new(Network::Routed, &[proxy], Source::ApiServer)?;
    let client = cluster.add_pod("client", 0)?;
    let start = |name| {
        let backend = cluster.add_pod(name, 0)?;
        let listener =
            backend.enter(|| Ok(TcpListener::bind((backend.address(Family::V4), PORT))?))?;
        let service = Service::new(name, Family::V4).backends(&[&backend]);
        let mut slice = service.slice(Family::V4);
        slice["ports"][0]["port"] = PORT.into();
        cluster.apply_object(&slice)?;
        cluster.apply_object(&service.object())?;
        anyhow::Ok((service, listener, backend))
    };
    let services = [start("first")?, start("second")?];
    let mut results: [Vec<f64>; 4] = Default::default();
    for round in 0..rounds as usize {
        let mut times = [[0.0; 2]; 3];
        for step in 0..LANES.len() {
            let lane = (round + step) % LANES.len();
            // Each lane follows a change of the table, whichever came before it.
            for has_failover in [!LANES[lane], LANES[lane]] {
                let first =
                    (services[0].0.clone()).annotated("sluice/failover", &has_failover.to_string());
                cluster.apply_object(&first.object())?;
                cluster.await_syncs(Family::V4)?;
            }
            let mut turns = [[0.0; TURNS]; 2];
            for turn in 0..TURNS {
                for (times, (service, listener, _)) in turns.iter_mut().zip(&services) {
                    times[turn] = microseconds_each(&client, service.cluster_ip(), listener)?;
                }
            }
            times[lane] = turns.map(|mut it| median(&mut it));
        }
        let [without, again, with] = times;
        let ratios = [
            again[1] / without[1],
            with[0] / without[0],
            with[1] / without[1],
        ];
        for (all, value) in results
            .iter_mut()
            .zip([without[0]].into_iter().chain(ratios))
        {
            all.push(value);
        }
    }
    Ok(results)
}

fn microseconds_each(client: &Machine, to: SocketAddr, listener: &TcpListener) -> Result<f64> {
    client.enter(|| {
        let spent = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        let start = spent()?;
        for _ in 0..CONNECTIONS {
            let stream = TcpStream::connect(to)?;
            let mut accepted = listener.accept()?;
            // The agent's probes wait there too.
            while accepted.1.ip() != client.address(Family::V4) {
                accepted = listener.accept()?;
            }
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            drop(stream);
        }
        Ok(spent()?.saturating_sub(start).as_secs_f64() * 1e6 / f64::from(CONNECTIONS))
    })
}
