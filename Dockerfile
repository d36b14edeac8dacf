FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Static, because the same file also runs in kube-scheduler's image, which has no C library.
RUN packaging/build-static --release

FROM scratch
# For the clouds' and Rancher's public certificates.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/LICENSE /src/target/release/berth /
USER 65532:65532
ENTRYPOINT ["/berth"]
