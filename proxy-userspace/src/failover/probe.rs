//! Probes a backend with a TCP handshake from the node, which no client can influence.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use futures::future::select_ok;
use proxy_common::net::L4Addr;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::TcpSocket,
    time::{sleep, timeout},
};

/// Each takes up to three sockets.
pub const MOST_AT_ONCE: usize = 128;
const PATIENCE: Duration = Duration::from_secs(1);
/// The kernel would send its second SYN only after a second.
const ATTEMPT_EVERY: Duration = Duration::from_millis(250);

/// Begins a TCP handshake with the backend's port. A refusal is an answer too, so the probe also
/// serves for UDP, which need not answer at all. Returns `None` if this node could not ask.
pub async fn answers(backend: L4Addr) -> Option<bool> {
    let attempt = async |number: u32| {
        sleep(ATTEMPT_EVERY * number).await;
        // Each has its own time, so that an agent that was held up does not blame the backend.
        let patience = PATIENCE.saturating_sub(ATTEMPT_EVERY * number);
        let outcome = timeout(patience, begin_handshake(backend.addr())).await;
        match outcome.map_err(drop)?.map_err(|it| it.kind()) {
            Ok(()) | Err(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => {
                Ok(Some(true))
            }
            Err(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => Err(()),
            Err(_) => Ok(None),
        }
    };
    let attempts = select_ok((0..3).map(|number| Box::pin(attempt(number))));
    attempts.await.map_or(Some(false), |(outcome, _)| outcome)
}

/// Sends a reset in place of the last acknowledgment, so that the backend's program sees nothing.
/// Some servers log a connection that says nothing, and MySQL bars a host after a hundred.
async fn begin_handshake(to: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    // The kernel then holds the acknowledgment back for 200 ms.
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    let socket = TcpSocket::from_std_stream(socket.into());
    socket.connect(to).await.map(drop)
}
