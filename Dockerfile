# The image of `cargo xtask image`, for those who have Docker and no Rust.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask image

FROM scratch
COPY --from=build /src/target/dist/rootfs /
ENV PATH=/usr/local/bin
ENTRYPOINT ["sluice"]
