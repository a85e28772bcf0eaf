/* A pre-forking web server whose workers share one limit for each client: prefork PORT FILE RULE
 *
 * The server listens on the loopback address, and prints its port. A killed worker is replaced,
 * and the clients' usage persists across restarts of the server. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <limitry.h>

constexpr int WORKER_COUNT = 4;

static void handle_request(int connection, struct in_addr client, const limitry_limit *limit) {
    char request[8192];
    if (read(connection, request, sizeof request) <= 0) {
        return;
    }
    limitry_claim claim =
        limitry_limit_claim(limit, limitry_key_address(&client, sizeof client), 1);
    limitry_decision decision;
    limitry_run(LIMITRY_OPERATION_ADMIT, &claim, 0, &decision);
    if (decision.allowed) {
        dprintf(connection, "HTTP/1.0 200 OK\r\n\r\nserved by %d\n", getpid());
    } else {
        dprintf(connection, "HTTP/1.0 429 Too Many Requests\r\nRetry-After: %u\r\n\r\n",
                decision.retry_after_s);
    }
}

[[noreturn]] static void run_worker(int listener, const limitry_limit *limit) {
    while (true) {
        struct sockaddr_in peer;
        int connection = accept(listener, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
        if (connection >= 0) {
            const struct timeval read_timeout = {.tv_sec = 5};
            setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &read_timeout, sizeof read_timeout);
            handle_request(connection, peer.sin_addr, limit);
            close(connection);
        }
    }
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: prefork PORT FILE RULE\n", stderr);
        return 2;
    }
    const char *path = argv[2];
    const char *rule = argv[3];
    limitry_limit *limit;
    limitry_error error;
    limitry_limit_settings settings = {.host_path = path};
    if (limitry_limit_new("clients", rule, &settings, &limit, &error) != LIMITRY_STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)atoi(argv[1])),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 128) ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address})) {
        perror("prefork");
        return 1;
    }
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    signal(SIGPIPE, SIG_IGN);

    for (int started_count = 0; started_count < WORKER_COUNT || wait(nullptr) > 0;
         started_count++) {
        if (fork() == 0) {
            run_worker(listener, limit);
        }
    }
}
