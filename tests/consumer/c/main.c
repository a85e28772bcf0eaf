#include <limitry.h>
#include <stdio.h>

int main(void) {
    limitry_keyed *users;
    limitry_error error;
    if (limitry_keyed_new("sliding-window 2/5s", NULL, &users, &error) != LIMITRY_STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    for (int i = 0; i < 3; i++) {
        limitry_decision decision;
        limitry_keyed_check(users, limitry_key_text("alice"), 1, &decision);
        puts(decision.allowed ? "served" : "refused");
    }
    limitry_keyed_free(users);
}
