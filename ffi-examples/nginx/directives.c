/* Parses the module's directives, and merges their levels. */

#include "module.h"

void *ngx_http_limitry_create_main_conf(ngx_conf_t *cf) {
    ngx_http_limitry_main_conf_t *conf = ngx_pcalloc(cf->pool, sizeof *conf);
    if (conf == nullptr || ngx_array_init(&conf->directives, cf->pool, 4,
                                          sizeof(ngx_http_limitry_directive_t *)) != NGX_OK) {
        return nullptr;
    }
    return conf;
}

void *ngx_http_limitry_create_loc_conf(ngx_conf_t *cf) {
    ngx_http_limitry_loc_conf_t *conf = ngx_palloc(cf->pool, sizeof *conf);
    if (conf != nullptr) {
        *conf = (ngx_http_limitry_loc_conf_t){
            .denial_status = NGX_CONF_UNSET_UINT,
            .denial_log_level = NGX_CONF_UNSET_UINT,
            .sends_headers = NGX_CONF_UNSET,
        };
    }
    return conf;
}

char *ngx_http_limitry_merge_loc_conf(ngx_conf_t *, void *parent, void *child) {
    const ngx_http_limitry_loc_conf_t *outer = parent;
    ngx_http_limitry_loc_conf_t *conf = child;
    if (conf->directives == nullptr) {
        conf->directives = outer->directives;
    }
    ngx_conf_merge_uint_value(conf->denial_status, outer->denial_status,
                              NGX_HTTP_TOO_MANY_REQUESTS);
    ngx_conf_merge_uint_value(conf->denial_log_level, outer->denial_log_level, NGX_LOG_WARN);
    ngx_conf_merge_value(conf->sends_headers, outer->sends_headers, 1);
    return NGX_CONF_OK;
}

static bool is_equal(ngx_str_t value, const char *text) {
    return value.len == ngx_strlen(text) && ngx_strncmp(value.data, text, value.len) == 0;
}

/* Stores in `position` the name, file and line of the directive that is being parsed, and records
 * that the configuration needs limitry_rules. */
static ngx_int_t register_directive(ngx_conf_t *cf, const ngx_command_t *command,
                                    ngx_str_t *position) {
    const ngx_str_t *file = &cf->conf_file->file.name;
    position->data =
        ngx_pnalloc(cf->pool, sizeof "\"\" in :" + command->name.len + file->len + NGX_INT_T_LEN);
    if (position->data == nullptr) {
        return NGX_ERROR;
    }
    const u_char *end =
        ngx_sprintf(position->data, "\"%V\" in %V:%ui", &command->name, file, cf->conf_file->line);
    position->len = end - position->data;

    ngx_http_limitry_main_conf_t *main_conf =
        ngx_http_conf_get_module_main_conf(cf, ngx_http_limitry_module);
    if (main_conf->first_dependent_directive.data == nullptr) {
        main_conf->first_dependent_directive = *position;
    }
    return NGX_OK;
}

/* limitry_rules FILE [watch=on|off] */
static char *parse_rules(ngx_conf_t *cf, ngx_command_t *, void *data) {
    ngx_http_limitry_main_conf_t *conf = data;
    const ngx_str_t *arguments = cf->args->elts;
    if (conf->rules_path.data != nullptr) {
        return "is duplicate";
    }
    conf->should_watch = cf->args->nelts == 2 || is_equal(arguments[2], "watch=on");
    if (!conf->should_watch && !is_equal(arguments[2], "watch=off")) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0,
                           "invalid parameter \"%V\", expected watch=on or watch=off",
                           &arguments[2]);
        return NGX_CONF_ERROR;
    }
    conf->rules_path = arguments[1];
    return ngx_conf_full_name(cf->cycle, &conf->rules_path, 1) == NGX_OK ? NGX_CONF_OK
                                                                         : NGX_CONF_ERROR;
}

/* Returns whether `value` is one named variable, such as "$host", and nothing else. */
static bool is_single_variable(ngx_str_t value) {
    static const char NAME_CHARACTERS[] = "abcdefghijklmnopqrstuvwxyz_0123456789";
    /* "$1" is a regular expression's capture. */
    return value.len > 1 && value.data[0] == '$' && (value.data[1] < '0' || value.data[1] > '9') &&
           strspn((const char *)value.data + 1, NAME_CHARACTERS) == value.len - 1;
}

/* Compiles `value`, which is NUL-terminated, into `parameter`. */
static ngx_int_t compile_parameter(ngx_conf_t *cf, ngx_str_t value,
                                   ngx_http_limitry_parameter_t *parameter) {
    parameter->variable_index = NGX_ERROR;
    if (is_single_variable(value)) {
        ngx_str_t name = {value.len - 1, value.data + 1};
        parameter->variable_index = ngx_http_get_variable_index(cf, &name);
    }
    parameter->complex_value = ngx_pcalloc(cf->pool, sizeof *parameter->complex_value);
    if (parameter->complex_value == nullptr) {
        return NGX_ERROR;
    }
    ngx_http_compile_complex_value_t compilation = {
        .cf = cf, .value = &value, .complex_value = parameter->complex_value};
    return ngx_http_compile_complex_value(&compilation);
}

/* Parses `argument`, which has the form NAME=VALUE, into its field of `directive`. */
static ngx_int_t parse_parameter(ngx_conf_t *cf, ngx_str_t argument,
                                 ngx_http_limitry_directive_t *directive) {
    const struct {
        ngx_str_t prefix;
        ngx_http_limitry_parameter_t *parameter;
    } fields[] = {
        {ngx_string("key="), &directive->key},
        {ngx_string("plan="), &directive->plan},
        {ngx_string("cost="), &directive->cost},
        {ngx_string("skip="), &directive->skip},
    };
    for (size_t index = 0; index < sizeof fields / sizeof *fields; index++) {
        const ngx_str_t prefix = fields[index].prefix;
        if (argument.len <= prefix.len ||
            ngx_strncmp(argument.data, prefix.data, prefix.len) != 0) {
            continue;
        }
        if (fields[index].parameter->complex_value != nullptr) {
            ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "duplicate parameter \"%V\"", &argument);
            return NGX_ERROR;
        }
        const ngx_str_t value = {argument.len - prefix.len, argument.data + prefix.len};
        return compile_parameter(cf, value, fields[index].parameter);
    }
    ngx_conf_log_error(NGX_LOG_EMERG, cf, 0,
                       "invalid parameter \"%V\", expected key=, plan=, cost= or skip= and a value",
                       &argument);
    return NGX_ERROR;
}

static ngx_int_t parse_parameters(ngx_conf_t *cf, ngx_http_limitry_directive_t *directive) {
    const ngx_str_t *arguments = cf->args->elts;
    for (ngx_uint_t index = 2; index < cf->args->nelts; index++) {
        if (parse_parameter(cf, arguments[index], directive) != NGX_OK) {
            return NGX_ERROR;
        }
    }
    /* As text, an address would match no range of the rules file, and each IPv6 address of one
     * client would be a key of its own. So these select the default key, which is an address. */
    const ngx_http_complex_value_t *key = directive->key.complex_value;
    if (key != nullptr &&
        (is_equal(key->value, "$binary_remote_addr") || is_equal(key->value, "$remote_addr"))) {
        directive->key.complex_value = nullptr;
    }
    const ngx_http_complex_value_t *cost = directive->cost.complex_value;
    if (cost != nullptr && cost->lengths == nullptr &&
        ngx_atoof(cost->value.data, cost->value.len) == NGX_ERROR) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0,
                           "invalid cost \"%V\", expected a whole number or a variable",
                           &cost->value);
        return NGX_ERROR;
    }
    /* A constant such as "http_x_internal", with its "$" forgotten, would disable the limit. */
    const ngx_http_complex_value_t *skip = directive->skip.complex_value;
    if (skip != nullptr && skip->lengths == nullptr) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "invalid skip \"%V\", expected a variable",
                           &skip->value);
        return NGX_ERROR;
    }
    return NGX_OK;
}

static ngx_int_t append_directive(ngx_array_t *array, ngx_http_limitry_directive_t *directive) {
    ngx_http_limitry_directive_t **element = ngx_array_push(array);
    if (element == nullptr) {
        return NGX_ERROR;
    }
    *element = directive;
    return NGX_OK;
}

/* limitry_limit NAME [key=VALUE] [plan=VALUE] [cost=VALUE] [skip=VALUE], or limitry_limit off */
static char *parse_limit(ngx_conf_t *cf, ngx_command_t *command, void *data) {
    ngx_http_limitry_loc_conf_t *conf = data;
    const ngx_str_t *arguments = cf->args->elts;
    const bool is_off = cf->args->nelts == 2 && is_equal(arguments[1], "off");
    if (conf->directives == nullptr) {
        conf->directives = ngx_array_create(cf->pool, 1, sizeof(ngx_http_limitry_directive_t *));
        if (conf->directives == nullptr) {
            return NGX_CONF_ERROR;
        }
    } else if (is_off || conf->directives->nelts == 0) {
        return "cannot be both \"off\" and a limit on one level";
    }
    if (is_off) {
        return NGX_CONF_OK;
    }
    if (conf->directives->nelts == LIMITRY_MAX_CLAIMS) {
        return "is used more than " ngx_value(LIMITRY_MAX_CLAIMS) " times on one level";
    }

    ngx_http_limitry_main_conf_t *main_conf =
        ngx_http_conf_get_module_main_conf(cf, ngx_http_limitry_module);
    ngx_http_limitry_directive_t *directive = ngx_pcalloc(cf->pool, sizeof *directive);
    if (directive == nullptr || register_directive(cf, command, &directive->position) != NGX_OK ||
        parse_parameters(cf, directive) != NGX_OK ||
        append_directive(conf->directives, directive) != NGX_OK ||
        append_directive(&main_conf->directives, directive) != NGX_OK) {
        return NGX_CONF_ERROR;
    }
    directive->name = arguments[1];
    return NGX_CONF_OK;
}

static char *set_content_handler(ngx_conf_t *cf, const ngx_command_t *command,
                                 ngx_http_handler_pt handler) {
    ngx_http_core_loc_conf_t *core = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    if (core->handler != nullptr) {
        return "is in a location that already has a content handler";
    }
    core->handler = handler;
    ngx_str_t position;
    return register_directive(cf, command, &position) == NGX_OK ? NGX_CONF_OK : NGX_CONF_ERROR;
}

static char *parse_metrics(ngx_conf_t *cf, ngx_command_t *command, void *) {
    return set_content_handler(cf, command, ngx_http_limitry_serve_metrics);
}

static char *parse_admin(ngx_conf_t *cf, ngx_command_t *command, void *) {
    ngx_http_limitry_main_conf_t *main_conf =
        ngx_http_conf_get_module_main_conf(cf, ngx_http_limitry_module);
    main_conf->admin_thread_pool = ngx_thread_pool_add(cf, nullptr);
    if (main_conf->admin_thread_pool == nullptr) {
        return NGX_CONF_ERROR;
    }
    return set_content_handler(cf, command, ngx_http_limitry_serve_admin);
}

static ngx_conf_num_bounds_t status_bounds = {ngx_conf_check_num_bounds, 400, 599};

static ngx_conf_enum_t log_levels[] = {
    {ngx_string("info"), NGX_LOG_INFO},
    {ngx_string("notice"), NGX_LOG_NOTICE},
    {ngx_string("warn"), NGX_LOG_WARN},
    {ngx_string("error"), NGX_LOG_ERR},
    {ngx_null_string, 0},
};

constexpr ngx_uint_t ANY_LEVEL = NGX_HTTP_MAIN_CONF | NGX_HTTP_SRV_CONF | NGX_HTTP_LOC_CONF;

ngx_command_t ngx_http_limitry_commands[] = {
    {.name = ngx_string("limitry_rules"),
     .type = NGX_HTTP_MAIN_CONF | NGX_CONF_TAKE12,
     .set = parse_rules,
     .conf = NGX_HTTP_MAIN_CONF_OFFSET},
    {.name = ngx_string("limitry_limit"),
     .type = ANY_LEVEL | NGX_CONF_1MORE,
     .set = parse_limit,
     .conf = NGX_HTTP_LOC_CONF_OFFSET},
    {.name = ngx_string("limitry_status"),
     .type = ANY_LEVEL | NGX_CONF_TAKE1,
     .set = ngx_conf_set_num_slot,
     .conf = NGX_HTTP_LOC_CONF_OFFSET,
     .offset = offsetof(ngx_http_limitry_loc_conf_t, denial_status),
     .post = &status_bounds},
    {.name = ngx_string("limitry_log_level"),
     .type = ANY_LEVEL | NGX_CONF_TAKE1,
     .set = ngx_conf_set_enum_slot,
     .conf = NGX_HTTP_LOC_CONF_OFFSET,
     .offset = offsetof(ngx_http_limitry_loc_conf_t, denial_log_level),
     .post = log_levels},
    {.name = ngx_string("limitry_headers"),
     .type = ANY_LEVEL | NGX_CONF_FLAG,
     .set = ngx_conf_set_flag_slot,
     .conf = NGX_HTTP_LOC_CONF_OFFSET,
     .offset = offsetof(ngx_http_limitry_loc_conf_t, sends_headers)},
    {.name = ngx_string("limitry_metrics"),
     .type = NGX_HTTP_LOC_CONF | NGX_CONF_NOARGS,
     .set = parse_metrics},
    {.name = ngx_string("limitry_admin"),
     .type = NGX_HTTP_LOC_CONF | NGX_CONF_NOARGS,
     .set = parse_admin},
    ngx_null_command,
};
