//! Tells, to within 1% of the time that it took, when a Service first leads to a backend.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use lab::{Machine, Pod};

pub const PORT: u16 = 9000;
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const PATIENCE: Duration = Duration::from_mins(5);

/// A pod with a socket that the prober itself serves, so that no other thread has to wake.
pub struct Backend {
    pub pod: Pod,
    socket: UdpSocket,
}

impl Backend {
    pub fn new(pod: Pod) -> Result<Self> {
        let socket = pod.enter(|| bind(PORT))?;
        Ok(Self { pod, socket })
    }

    /// Answers all that has come.
    fn serve(&self) {
        while let Ok((_, client)) = self.socket.recv_from(&mut [0]) {
            // The client then goes without, and asks again.
            let _ = self.socket.send_to(b"!", client);
        }
    }
}

fn bind(port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(("0.0.0.0", port))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The time from the start of `cause` until `backend` answers a new flow from `client`.
pub fn time(
    client: &Machine,
    frontend: SocketAddr,
    backend: &Backend,
    cause: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    thread::scope(|scope| {
        let prober = scope.spawn(|| client.enter(|| await_answer(frontend, backend)));
        let start = Instant::now();
        cause()?;
        let answered = prober
            .join()
            .map_err(|_| anyhow!("the prober panicked"))??;
        Ok(answered - start)
    })
}

fn await_answer(frontend: SocketAddr, backend: &Backend) -> Result<Instant> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        // Between veths, a datagram has arrived by the time that it has been sent.
        let socket = bind(0)?;
        socket.send_to(b"?", frontend)?;
        backend.serve();
        if socket
            .recv_from(&mut [0])
            .is_ok_and(|(_, from)| from == frontend)
        {
            return Ok(Instant::now());
        }
        thread::sleep(SHORTEST_PAUSE.max(start.elapsed() / 100));
    }
    bail!(
        "{frontend} has not led to {} in {PATIENCE:?}",
        backend.pod.name()
    )
}

/// Opens `flows` flows, each with one request and its answer.
pub fn open_flows(
    client: &Machine,
    frontend: SocketAddr,
    backend: &Backend,
    flows: u16,
) -> Result<()> {
    client.enter(|| {
        // Above the ports that the lab serves on, and below those that the kernel gives out.
        (10_000..10_000 + flows).try_for_each(|port| {
            let socket = bind(port)?;
            socket.send_to(b"?", frontend)?;
            backend.serve();
            Ok(())
        })
    })
}
