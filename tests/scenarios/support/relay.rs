//! A TCP relay in front of the API server, which fails as networks do.

use std::{
    io::{self, Read as _, Write as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

use anyhow::Result;
use lab::address::API_SERVER;

/// Has the agent use a connection for each request, so that one can stall alone.
pub const CONNECTION_EACH: &str = "DISABLE_HTTP2=1";

pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each connection's end toward the client, in order of arrival.
    connections: Vec<TcpStream>,
    /// So many of the first connections carry nothing any more.
    silenced: usize,
    /// How many bytes a connection carries each way before it stalls.
    allowance: Option<usize>,
    /// As an HTTP proxy, it keeps each client's request here.
    tunnels: Option<Vec<String>>,
    is_refusing: bool,
    has_ended: bool,
}

impl Relay {
    /// At the server's own address, for which its certificate is good.
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind((API_SERVER, 0))?;
        let relay = Self {
            address: listener.local_addr()?,
            shared: Arc::default(),
        };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared.state.lock().unwrap().has_ended {
                    break;
                }
                // The client sees what the relay does: a connection that fails.
                let _ = shared.connect(client);
            }
        });
        Ok(relay)
    }

    /// An HTTP proxy, whose every tunnel leads to the server.
    pub fn start_as_proxy() -> Result<Self> {
        let relay = Self::start()?;
        relay.change(|state| state.tunnels = Some(Vec::new()));
        Ok(relay)
    }

    /// The requests for tunnels since the last call.
    pub fn take_tunnels(&self) -> Vec<String> {
        let mut state = self.shared.state.lock().unwrap();
        state.tunnels.replace(Vec::new()).unwrap_or_default()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn flag(&self) -> String {
        format!("--master={}", self.url())
    }

    /// The present connections go dead, and neither end is told.
    pub fn silence(&self) {
        self.change(|state| state.silenced = state.connections.len());
    }

    pub fn stall_after(&self, bytes: usize) {
        self.change(|state| state.allowance = Some(bytes));
    }

    /// Ends every connection, and each new one at once.
    pub fn refuse(&self) {
        self.change(|state| {
            state.is_refusing = true;
            for connection in &state.connections {
                let _ = connection.shutdown(Shutdown::Both);
            }
        });
    }

    pub fn recover(&self) {
        self.change(|state| (state.allowance, state.is_refusing) = (None, false));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.refuse();
        self.change(|state| state.has_ended = true);
        // This wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn connect(self: &Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_refusing {
            return Ok(());
        }
        if let Some(tunnels) = &mut state.tunnels {
            let (mut head, mut byte) = (String::new(), [0]);
            while !head.ends_with("\r\n\r\n") {
                client.read_exact(&mut byte)?;
                head.push(byte[0].into());
            }
            tunnels.push(head);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let (number, server) = (
            state.connections.len(),
            TcpStream::connect((API_SERVER, 6443))?,
        );
        for (from, to) in [(&client, &server), (&server, &client)] {
            let (shared, from, to) = (self.clone(), from.try_clone()?, to.try_clone()?);
            to.set_nodelay(true)?;
            thread::spawn(move || shared.carry(number, &from, &to));
        }
        state.connections.push(client);
        Ok(())
    }

    fn carry(&self, number: usize, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        let (mut buffer, mut carried) = ([0; 8192], 0);
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            carried += length;
            let is_held = |state: &mut State| {
                let is_stalled = state.allowance.is_some_and(|bytes| carried > bytes);
                (number < state.silenced || is_stalled) && !state.has_ended
            };
            drop(self.changed.wait_while(self.state.lock().unwrap(), is_held));
            if length == 0 {
                return to.shutdown(Shutdown::Both);
            }
            to.write_all(&buffer[..length])?;
        }
    }
}
