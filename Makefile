# `make test` is everything that CI runs. docs/development.md lists the other targets.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARGET := $(or $(CARGO_TARGET_DIR),target)
# The C, C++ and Go programs in this repository build against this install prefix, as a user's would.
STAGE := $(CURDIR)/build/prefix
ARCHIVE := build/prefix/lib/liblimitry.a
COMMAND := build/prefix/bin/limitry
WARNINGS := -Wall -Wextra -pedantic -Werror
LINK := $$(scripts/setup.sh pkg-config >&2; pkg-config --cflags --libs limitry)
GO_ADAPTERS := go/grpclimit go/promlimit go/frameworktest
GO_MODULES := go $(GO_ADAPTERS) ffi-examples/go benches/go tests/service tests/nginx
VALGRIND := valgrind --quiet --fair-sched=yes --error-exitcode=1 --leak-check=full --show-possibly-lost=no --errors-for-leak-kinds=definite
# The cargo arguments of `test-rust`. A build with the same arguments reuses that target's artifacts.
TEST_ARGUMENTS := --locked -p limitry -p limitry-capi -p limitry-cli -p mos -p replay --all-features
# $(call BUILD_PROGRAM,PACKAGE,BINARY) builds a Rust program. Test targets override it to reuse the debug build.
BUILD_PROGRAM = cargo build --locked --release -p $(1) && mkdir -p build && install -s $(TARGET)/release/$(2) $@
EXAMPLES := $(TARGET)/debug/examples
PLATFORMS := linux-amd64 linux-amd64-musl linux-arm64 linux-arm64-musl
THIS_PLATFORM := $(shell uname -s | tr A-Z a-z)-$(shell uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
MUSL := $(THIS_PLATFORM)-musl
# For the tests of linking and installing, where each optimised build would take minutes.
UNOPTIMISED := CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
# A second target directory, so that the background jobs of `make test` do not wait for cargo's lock.
BACKGROUND_TARGET := CARGO_TARGET_DIR=$(TARGET)/background
REPLAYS := $(addprefix build/replay-,rust c cpp go)
NGINX := build/nginx/usr/sbin/nginx
NGINX_MODULE := build/ngx_http_limitry_module.so
WITH_REDIS := scripts/with-redis.sh
BENCH ?= overview
RECIPE_BENCH_PROGRAMS := build/bench-c-recipes build/bench-go-recipes
OPERATION_BENCH_PROGRAMS := $(foreach language,rust c go,build/bench-$(language)-operations)
OTHER_BENCH_PROGRAMS := $(addprefix build/bench-,c cpp go go-cgo go-shared go-web go-adapters)
PREFIX ?= /usr/local
SCRIPTS := .ci/run $(wildcard scripts/*.sh tests/*.sh loom-tests/*.sh loom-tests/mutants/*.sh soak/*.sh) tests/nginx/unpack.sh ffi-examples/nginx/build.sh ffi-examples/nginx/config

export PKG_CONFIG_PATH := $(STAGE)/lib/pkgconfig
GO := CGO_CFLAGS="-O2 $(WARNINGS:-pedantic=) -Wno-unused-parameter" go
# $(call WRITE_ARCHIVE_CHECKSUM,PREFIX) writes a checksum of PREFIX and the archive to a Go header. Go's build cache
# tracks a package's headers, but not the library that it links.
WRITE_ARCHIVE_CHECKSUM = rm -f go/internal/native/installed.h && echo "\#define LIMITRY_ARCHIVES $$(echo "$(1)" | cat - $(ARCHIVE) | cksum | cut -d' ' -f1)" >go/internal/native/installed.h

.PHONY: test lint lint-rust lint-others test-rust test-c test-go test-replay test-examples test-service test-nginx test-stranger test-musl test-platforms test-redis-versions loom mutants soak pictures demo install dist dist-all examples header notices check bench clean FORCE
.DELETE_ON_ERROR:
.NOTPARALLEL:

# Linking and most tests leave a core idle, so the jobs that do not depend on timing run in the background at low priority.
test:
	@scripts/setup.sh cargo cc rustfmt clippy
	@scripts/cross.sh $(MUSL) mkdir -p build
	nice -n 19 $(MAKE) $(BACKGROUND_TARGET) lint-rust loom build/prefix-musl >build/background.log 2>&1 & \
	$(MAKE) test-rust lint-others test-c test-go test-replay test-examples test-service test-nginx test-stranger; \
	status=$$?; wait $$! || status=1; cat build/background.log; exit $$status
	$(MAKE) $(BACKGROUND_TARGET) test-musl

test-replay test-service test-stranger: BUILD_PROGRAM = cargo build $(TEST_ARGUMENTS) --bins --examples && mkdir -p build && install -s $(TARGET)/debug/$(2) $@

# `make check` leaves out these Rust tests, and those in tests/redis and tests/shedder.
SLOW_TESTS := allocations cancelling full_table mappings out_of_memory properties rule_changes sequences small_stack threads trickle
QUICK_TESTS := $(filter-out $(SLOW_TESTS),$(basename $(notdir $(wildcard tests/*.rs capi/tests/*.rs cli/tests/*.rs)))) registry

check:
	@scripts/setup.sh cargo cc rustfmt redis-server promtool tzdata
	cargo fmt --all --check
	tests/snippets.sh
	$(WITH_REDIS) cargo test $(TEST_ARGUMENTS) --lib $(addprefix --test ,$(QUICK_TESTS))

lint: lint-rust lint-others

lint-rust:
	@scripts/setup.sh cargo cc rustfmt clippy
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	for features in '' calendar tokio redis rules tonic; do cargo clippy --locked -p limitry --features "$$features" -- -D warnings || exit; done
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --all-features

lint-others: $(ARCHIVE) build/bench-c build/bench-cpp build/bench-c-recipes build/bench-c-operations
	@scripts/setup.sh go pkg-config rustfmt shellcheck
	shellcheck $(SCRIPTS)
	tests/snippets.sh
	scripts/notices.sh check
	scripts/lint-python.sh
	rustfmt --edition 2024 --check tests/consumer/*/*.rs tests/consumer/rust/src/*.rs
	! gofmt -l $(GO_MODULES) tests/consumer | grep .
	for module in $(GO_MODULES); do $(GO) -C $$module vet ./... || exit; done

test-rust:
	@scripts/setup.sh redis-server nutcracker openssl promtool tzdata
	$(WITH_REDIS) cargo test $(TEST_ARGUMENTS)

test-examples: build/prefork-c
	tests/prefork.sh $<
	cargo build $(TEST_ARGUMENTS) --examples
	@mkdir -p build
	$(EXAMPLES)/flaky-backend | tee build/flaky-backend.out
	grep -q 'Closed -> Open' build/flaky-backend.out && grep -q 'it ends Closed' build/flaky-backend.out
	$(EXAMPLES)/flash-sale | tee build/flash-sale.out
	grep -q '^100 bought' build/flash-sale.out && grep -Eq '^9900 heard.* [0-4]?[0-9]{1,3} ms' build/flash-sale.out
	$(EXAMPLES)/pictures build
	for picture in docs/pictures/*.svg; do cmp $$picture build/$${picture##*/} || exit; done

test-c: $(addprefix build/test-,limiter-c limiter-cpp guard-c guard-cpp shared-c shared-cpp registry-c registry-cpp plans-c quotas-c quotas-cpp overload-c overload-cpp coroutines-cpp middleware-cpp leaves-c fork-c $(if $(filter Linux,$(shell uname)),process-c host-c))
	@scripts/setup.sh valgrind redis-server
	for program in $^; do $(WITH_REDIS) $$program || exit; done
	for program in $(filter-out %-fork-c %-process-c %-host-c,$^); do $(WITH_REDIS) $(VALGRIND) $$program slow || exit; done
	tests/abi.sh build/prefix

test-go: $(ARCHIVE)
	@scripts/setup.sh objdump go pkg-config redis-server
	$(WITH_REDIS) env GOGC=5 $(GO) -C go test -count=1 ./...
	$(WITH_REDIS) env GOEXPERIMENT=cgocheck2 $(GO) -C go test -count=1 -race ./...
	for module in $(GO_ADAPTERS); do $(GO) -C $$module test -count=1 ./... || exit; done
	$(GO) -C benches/go test -count=1 ./differential
	GOEXPERIMENT=cgocheck2 $(GO) -C benches/go test -count=1 -race ./differential
	$(GO) -C go test -count=1 -buildmode=pie ./internal/native

test-service: build/mos-rust build/mos-go build/gateway-go
	@scripts/setup.sh go redis-server promtool
	$(WITH_REDIS) go -C tests/service test -count=1 ./...

test-nginx: $(NGINX_MODULE)
	@scripts/setup.sh go redis-server
	tests/nginx.sh $(NGINX) $<

test-stranger: dist
	@scripts/setup.sh git c++ cmake go pkg-config
	$(UNOPTIMISED) tests/consumer.sh

test-musl: build/prefix-musl
	@scripts/setup.sh redis-server
	scripts/dist.sh $(VERSION) build/dist-musl $(MUSL)=build/prefix-musl
	scripts/cross.sh $(MUSL) $(WITH_REDIS) tests/platform.sh $(MUSL) build/dist-musl

test-platforms: dist-all
	@scripts/setup.sh redis-server
	for platform in $(PLATFORMS); do scripts/cross.sh $$platform $(WITH_REDIS) tests/platform.sh $$platform build/dist all || exit; done

test-redis-versions:
	@scripts/setup.sh nutcracker openssl tzdata
	scripts/test-redis-versions.sh

test-replay: $(REPLAYS)
	tests/replay.sh $^

loom:
	cargo test --locked --profile loom -p limitry-loom

mutants:
	loom-tests/mutants.sh "$(ONLY)"

soak:
	@scripts/setup.sh cargo cc c++ redis-server openssl promtool
	soak/run.sh $(ONLY)

pictures:
	cargo build $(TEST_ARGUMENTS) --examples
	$(EXAMPLES)/pictures docs/pictures

demo:
	@scripts/setup.sh cargo cc
	cargo run --locked --profile demo -p limitry-cli --no-default-features -- replay "token-bucket 2/s burst 5" examples/api.trace

examples: $(REPLAYS) build/prefork-c build/mos-rust build/mos-go build/gateway-go

install: $(COMMAND)
	mkdir -p "$(DESTDIR)$(PREFIX)"
	tar -cf - -C build/prefix bin include lib share | tar -xof - -C "$(DESTDIR)$(PREFIX)"
	@$(call WRITE_ARCHIVE_CHECKSUM,$(PREFIX))

dist: $(COMMAND)
	scripts/dist.sh $(VERSION) build/dist $(THIS_PLATFORM)=build/prefix

dist-all: $(addprefix build/platforms/,$(PLATFORMS))
	scripts/dist.sh $(VERSION) build/dist $(foreach prefix,$^,$(notdir $(prefix))=$(prefix))

header:
	LIMITRY_WRITE_HEADER=1 cargo test --locked -p limitry-capi --test header

notices:
	scripts/notices.sh write

bench: $(if $(FOLLY),build/bench-folly) $(if $(filter all replay,$(BENCH)),build/limitry)
bench: $(if $(filter all recipes,$(BENCH)),$(RECIPE_BENCH_PROGRAMS))
bench: $(if $(filter all instructions operations,$(BENCH)),$(OPERATION_BENCH_PROGRAMS))
bench: $(if $(filter all instructions,$(BENCH)),build/bench-deterministic.so)
bench: $(if $(filter all overload,$(BENCH)),build/bench-go-overload)
bench: $(if $(filter all nginx,$(BENCH)),$(NGINX_MODULE))
bench: $(if $(filter-out recipes instructions operations overload nginx,$(BENCH)),$(OTHER_BENCH_PROGRAMS))
	@scripts/setup.sh redis-server wrk
	$(WITH_REDIS) cargo bench --locked --no-fail-fast -p limitry-benches $(patsubst %,--bench %,$(filter-out all,$(BENCH))) -- "$(ONLY)" >build/bench.log 2>&1; \
	status=$$?; grep -E '^(###|\||- )' build/bench.log | sed 's/^###.*/\n&\n/'; \
	[ $$status = 0 ] || grep -Ev '^(###|\||- |$$)' build/bench.log | tail; exit $$status

clean:
	cargo clean
	rm -rf build

$(TARGET)/release/liblimitry_capi.a: FORCE
	@scripts/setup.sh cargo cc
	cargo build --locked --release -p limitry-capi

$(ARCHIVE): $(TARGET)/release/liblimitry_capi.a $(wildcard include/*.h* include/limitry/* capi/package/* capi/notices/NOTICE-*) scripts/stage.sh
	scripts/stage.sh $< $(VERSION) build/prefix
	@$(call WRITE_ARCHIVE_CHECKSUM,$(STAGE))

$(NGINX):
	tests/nginx/unpack.sh build/nginx

$(NGINX_MODULE): $(wildcard ffi-examples/nginx/*) $(ARCHIVE) | $(NGINX)
	@scripts/setup.sh cc pkg-config libpcre2-dev libssl-dev zlib1g-dev
	ffi-examples/nginx/build.sh $@ build/nginx/usr/share/nginx/src

build/prefix-musl: FORCE
	$(UNOPTIMISED) scripts/cross.sh $(MUSL) scripts/build.sh $(VERSION) $@

build/platforms/%: FORCE
	scripts/cross.sh $* scripts/build.sh $(VERSION) $@

build/limitry: FORCE
	@scripts/setup.sh cargo cc
	$(call BUILD_PROGRAM,limitry-cli,limitry)

$(COMMAND): $(ARCHIVE) build/limitry
	mkdir -p $(@D)
	cp build/limitry $@

build/replay-rust: FORCE
	@scripts/setup.sh cargo cc
	$(call BUILD_PROGRAM,replay,replay)

build/mos-rust: FORCE
	@scripts/setup.sh cargo cc
	$(call BUILD_PROGRAM,mos,mos)

build/%-c: ffi-examples/c/%.c $(ARCHIVE)
	$(CC) -std=c23 -O2 $(WARNINGS) -o $@ $< $(LINK)

build/%-cpp: ffi-examples/cpp/%.cpp $(ARCHIVE)
	@scripts/setup.sh c++
	$(CXX) -std=c++23 -O2 $(WARNINGS) -o $@ $< $(LINK)

build/bench-c: benches/c/bench.c benches/c/calls.h $(ARCHIVE)
	$(CC) -std=c23 -O2 $(WARNINGS) -o $@ $< $(LINK)

build/bench-c-%: benches/c/%.c benches/c/commands.h $(ARCHIVE)
	$(CC) -std=c23 -O2 $(WARNINGS) -o $@ $< $(LINK)

build/bench-rust-operations: FORCE
	@scripts/setup.sh cargo cc
	cargo build --locked --release -p limitry-benches --example operations
	mkdir -p build && cp $(TARGET)/release/examples/operations $@

build/bench-deterministic.so: benches/c/deterministic.c
	@scripts/setup.sh cc valgrind
	$(CC) -std=c23 -O2 $(WARNINGS) -shared -fPIC -o $@ $<

build/bench-cpp: benches/c/bench.c benches/c/calls.hpp $(ARCHIVE)
	@scripts/setup.sh c++
	$(CXX) -std=c++23 -O2 $(WARNINGS) -o $@ -x c++ $< -x none $(LINK)

build/bench-go: $(ARCHIVE) FORCE
	@scripts/setup.sh go pkg-config
	$(GO) -C benches/go build -o ../../$@ ./check

build/bench-go-cgo: $(ARCHIVE) FORCE
	$(GO) -C benches/go build -tags limitry_cgo -o ../../$@ ./check

build/bench-folly: benches/c/bench.c benches/c/folly.hpp
	$(CXX) -std=c++23 -O2 -DNDEBUG $(WARNINGS) -DBENCH_FOLLY -DGLOG_USE_GLOG_EXPORT -isystem $(FOLLY)/include -o $@ -x c++ $< -x none \
		-L$(FOLLY)/lib -Wl,-rpath,$(FOLLY)/lib -lfolly -lglog -lfmt -pthread

build/bench-go-%: $(ARCHIVE) FORCE
	@scripts/setup.sh go pkg-config
	$(GO) -C benches/go build -o ../../$@ ./$*

build/%-go: $(ARCHIVE) FORCE
	@scripts/setup.sh go pkg-config
	$(GO) -C ffi-examples/go build -o ../../$@ ./$*

build/test-%-c: capi/tests/c/%.c capi/tests/c/expect.h $(ARCHIVE)
	$(CC) -std=c23 -g $(WARNINGS) -o $@ $< $(LINK)

build/test-%-cpp: capi/tests/c/%.cpp capi/tests/c/expect.h $(ARCHIVE)
	@scripts/setup.sh c++
	$(CXX) -std=c++23 -g $(WARNINGS) -o $@ $< $(LINK)
