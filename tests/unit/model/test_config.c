#include "support/support.h"

#include "base/memory.h"
#include "model/config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LLAMA3                                                                                         \
    "'rope_type':'llama3','factor':8,'low_freq_factor':1,'high_freq_factor':4,'original_max_position_" \
    "embeddings':64"

static char notices[4096];

static void keep_notice(void *user, const char *message) {
    (void)user;
    size_t length = strlen(notices);
    snprintf(notices + length, sizeof notices - length, "%s\n", message);
}

/* JSON that is written with single quotes, to be readable here. */
static cJSON *object_of(const char *members) {
    char *text = ag__format("{%s}", members);
    REQUIRE(text);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    cJSON *json;
    assert_ok(ag__json_parse(&(ag__json_source){.name = "test"}, text, strlen(text), &json));
    free(text);
    return json;
}

static ag_status read_json(cJSON *source, bool is_handwritten, ag__config *config) {
    notices[0] = '\0';
    return ag__config_read(
        source,
        &(ag__config_reading){"c.json", &(ag__log){keep_notice, NULL}, .is_handwritten = is_handwritten},
        config);
}

/* A small llama config with `changes` laid over it. The value "absent" removes a key. */
static cJSON *changed(const char *changes) {
    cJSON *source = object_of("'model_type':'llama','vocab_size':256,'hidden_size':48,'intermediate_size':80,"
                              "'num_hidden_layers':2,'num_attention_heads':4");
    cJSON *extra  = object_of(changes), *item;
    cJSON_ArrayForEach (item, extra) {
        if (cJSON_IsString(item) && strcmp(item->valuestring, "absent") == 0)
            cJSON_DeleteItemFromObjectCaseSensitive(source, item->string);
        else
            assert_ok(ag__json_set(source, item->string, cJSON_Duplicate(item, true)));
    }
    cJSON_Delete(extra);
    return source;
}

static void assert_has(const cJSON *json, const char *members) {
    cJSON *expected = object_of(members), *item;
    cJSON_ArrayForEach (item, expected) {
        if (!cJSON_Compare(item, cJSON_GetObjectItemCaseSensitive(json, item->string), true))
            FAIL("\"%s\" is not as in %s", item->string, members);
    }
    cJSON_Delete(expected);
}

static void defaults_are_those_of_each_family(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "'head_dim':12,'num_key_value_heads':4,'rms_norm_eps':1e-6,'initializer_range':0.02,"
             "'tie_word_embeddings':false,'qkv_bias':false,'o_bias':false,'mlp_bias':false,'qk_norm':false"},
        {"'sliding_window':null,'rope_scaling':null,'head_dim':null,'pad_token_id':null", "'head_dim':12"},
        {"'num_key_value_heads':2,'head_dim':32", "'head_dim':32,'num_key_value_heads':2"},
        {"'attention_bias':true,'mlp_bias':true", "'qkv_bias':true,'o_bias':true,'mlp_bias':true"},
        {"'model_type':'qwen2','sliding_window':32768,'use_sliding_window':false,'max_window_layers':1",
         "'qkv_bias':true,'o_bias':false,'qk_norm':false,'head_dim':12"},
        {"'model_type':'qwen3','layer_types':['full_attention','full_attention']",
         "'qkv_bias':false,'qk_norm':true,'head_dim':128"},
        {"'model_type':'qwen2','use_sliding_window':true,'sliding_window':9,'max_window_layers':1",
         "'layer_types':['full_attention','sliding_attention']"},
        {"'model_type':'gpt2','head_dim':14,'num_key_value_heads':2",
         "'head_dim':12,'num_key_value_heads':4"},
        {"'model_type':'mistral'",
         "'sliding_window':4096,'layer_types':['sliding_attention','sliding_attention']"},
        {"'model_type':'mistral','sliding_window':null", "'sliding_window':null"},
        {"'model_type':'gemma3_text','sliding_window_pattern':2",
         "'head_dim':256,'tie_word_embeddings':true,'layer_types':['sliding_attention','full_attention']"},
        {"'model_type':'gpt2','n_embd':40,'intermediate_size':'absent'",
         "'hidden_size':40,'intermediate_size':160,'max_position_embeddings':1024,'rms_norm_eps':1e-5"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        ag__config config;
        assert_ok(read_json(changed(cases[i][0]), true, &config));
        assert_has(config.settings, cases[i][1]);
        assert_string_equal(notices, "");
        ag__config_free(&config);
    }
}

static void what_is_wrong_or_unsupported_is_named(void **state) {
    (void)state;
    static const struct {
        const char *changes, *message;
        ag_status   status;
    } cases[] = {
        {"'hidden_size':null", "\"hidden_size\" is null", AG_ERR_FILE},
        {"'vocab_size':'absent'", "\"vocab_size\" is missing", AG_ERR_FILE},
        {"'model_type':'absent'", "\"model_type\" is missing", AG_ERR_FILE},
        {"'head_dim':0", "\"head_dim\" must be at least 1", AG_ERR_FILE},
        {"'head_dim':7", "even", AG_ERR_FILE},
        {"'hidden_size':'48'", "\"hidden_size\" must be a whole number, not a string", AG_ERR_FILE},
        {"'num_hidden_layers':-1", "\"num_hidden_layers\"", AG_ERR_FILE},
        {"'num_attention_heads':5,'num_key_value_heads':2", "\"num_key_value_heads\" (2)", AG_ERR_FILE},
        {"'num_attention_heads':5", "\"hidden_size\" (48) is not a multiple", AG_ERR_FILE},
        {"'tie_word_embeddings':1", "true or false", AG_ERR_FILE},
        {"'rms_norm_eps':-1", "\"rms_norm_eps\"", AG_ERR_FILE},
        {"'rope_theta':0", "\"rope_theta\"", AG_ERR_FILE},
        {"'rope_scaling':8", "\"rope_scaling\": must be an object", AG_ERR_FILE},
        {"'rope_scaling':{'factor':8}", "\"rope_type\" is missing", AG_ERR_FILE},
        {"'rope_scaling':{'rope_type':'llama3','factor':8}", "\"low_freq_factor\" is missing", AG_ERR_FILE},
        {"'hidden_size':'absent','hiden_size':48", "did you mean \"hidden_size\"?", AG_ERR_FILE},
        {"'Tie-Word-Embedings':true", "did you mean \"tie_word_embeddings\"?", AG_ERR_FILE},
        {"'rope_parameters':{'rope_thetta':5}", "did you mean \"rope_theta\"?", AG_ERR_FILE},
        {"'num_hidden_layers':1e9", "above the limit of 1024", AG_ERR_UNSUPPORTED},
        {"'model_type':'mamba'", "\"mamba\" is not supported", AG_ERR_UNSUPPORTED},
        {"'model_type':'granite','num_local_experts':8", "num_local_experts", AG_ERR_UNSUPPORTED},
        {"'model_type':'qwen3','layer_types':['linear_attention']", "linear_attention", AG_ERR_UNSUPPORTED},
        {"'rope_scaling':{'type':'dynamic','factor':4}", "\"dynamic\"", AG_ERR_UNSUPPORTED},
        {"'rope_scaling':{'type':'yarn','factor':4}", "original_max_position_embeddings", AG_ERR_FILE},
        {"'model_type':'phi3','rope_scaling':{'type':'longrope','short_factor':[1],'long_factor':[1]}",
         "list of 6 positive", AG_ERR_FILE},
        {"'model_type':'phi3','partial_rotary_factor':0.25", "rotate 3 channels", AG_ERR_FILE},
        {"'model_type':'phi3','attention_bias':true", "attention_bias", AG_ERR_UNSUPPORTED},
        {"'model_type':'mistral','sliding_window':0", "\"sliding_window\" from 1", AG_ERR_FILE},
        {"'model_type':'mistral','layer_types':['sliding_attention']", "each of the 2 layers", AG_ERR_FILE},
        {"'model_type':'smollm3','no_rope_layers':[1]", "each of the 2 layers", AG_ERR_FILE},
        {"'model_type':'smollm3','no_rope_layer_interval':0", "positive integer", AG_ERR_FILE},
        {"'model_type':'granite','logits_scaling':0", "\"logits_scaling\" must be above 0", AG_ERR_FILE},
        {"'model_type':'granite','logit_scaling':2", "did you mean \"logits_scaling\"?", AG_ERR_FILE},
        {"'model_type':'gemma3_text','use_bidirectional_attention':true", "causal", AG_ERR_UNSUPPORTED},
        {"'model_type':'gemma3_text','rope_parameters':{'rope_theta':5}", "sliding_attention", AG_ERR_FILE},
        {"'model_type':'gpt2','hidden_size':'absent'", "\"n_embd\" is missing", AG_ERR_FILE},
        {"'model_type':'gpt2','n_head':'4'", "\"n_head\" must be a whole number", AG_ERR_FILE},
        {"'model_type':'gpt2','activation_function':'mish'", "\"mish\"", AG_ERR_UNSUPPORTED},
        {"'rope_parameters':{'rope_type':'invented'}", "\"invented\"", AG_ERR_UNSUPPORTED},
        {"'rope_parameters':{'full_attention':{}}", "each kind of layer", AG_ERR_UNSUPPORTED},
        {"'partial_rotary_factor':0.5", "partial_rotary_factor", AG_ERR_UNSUPPORTED},
        {"'sliding_window':16", "sliding_window", AG_ERR_UNSUPPORTED},
        {"'layer_types':['full_attention','sliding_attention']", "sliding_attention", AG_ERR_UNSUPPORTED},
        {"'model_type':'qwen3','mlp_bias':true", "mlp_bias", AG_ERR_UNSUPPORTED},
        {"'attention_dropout':0.1", "attention_dropout", AG_ERR_UNSUPPORTED},
        {"'quantization_config':{'bits':4}", "quantization_config", AG_ERR_UNSUPPORTED},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        ag__config config;
        assert_fails(read_json(changed(cases[i].changes), true, &config), cases[i].status, "c.json",
                     cases[i].message);
    }
}

static void ignored_keys_get_a_notice(void **state) {
    (void)state;
    ag__config config;
    assert_ok(read_json(changed("'n_kv_heads':2"), true, &config));
    assert_non_null(strstr(notices, "\"n_kv_heads\" is ignored"));
    ag__config_free(&config);
    assert_ok(read_json(changed("'rope_thetta':5,'n_kv_heads':2"), false, &config));
    assert_string_equal(notices, "c.json: unknown key \"rope_thetta\"; did you mean \"rope_theta\"?\n");
    ag__config_free(&config);
}

static void both_rope_spellings_give_the_same_frequencies(void **state) {
    (void)state;
    static const char *const spellings[] = {"'rope_theta':250000,'rope_scaling':{" LLAMA3 "}",
                                            "'rope_parameters':{'rope_theta':250000," LLAMA3 "}"};
    /* Pair 0 turns over four times in 64 positions and is kept, pair 1 is blended, and the rest are slowed.
     */
    const double second = pow(250000, -1.0 / 6), blend = (64 * second / (2 * M_PI) - 1) / 3;
    const float  expected[] = {1,
                               (float)(second * (blend + (1 - blend) / 8)),
                               (float)(pow(second, 2) / 8),
                               (float)(pow(second, 3) / 8),
                               (float)(pow(second, 4) / 8),
                               (float)(pow(second, 5) / 8)};
    for (size_t i = 0; i < AG__COUNT(spellings); i++) {
        ag__config config;
        assert_ok(read_json(changed(spellings[i]), true, &config));
        for (size_t pair = 0; pair < 6; pair++)
            REQUIRE(relative_error(&config.rope[0].table.rows[pair].frequency, expected + pair, 1) < 1e-6);
        ag__config_free(&config);
    }
}

static void an_export_is_explicit_and_has_both_rope_spellings(void **state) {
    (void)state;
    ag__config config;
    cJSON     *json;
    assert_ok(
        read_json(changed("'model_type':'qwen3','head_dim':null,'eos_token_id':[5,9],'torch_dtype':'float16',"
                          "'rope_parameters':{'rope_theta':250000," LLAMA3 "}"),
                  true, &config));
    assert_ok(ag__config_export(&config, AG__F32, &json));
    assert_ok(ag__json_write(scratch_path("config.json"), json));
    cJSON_Delete(json);
    ag__config_free(&config);

    assert_ok(ag__json_read(scratch_path("config.json"), AG__CONFIG_LIMIT_BYTES, &json));
    assert_has(json, "'architectures':['Qwen3ForCausalLM'],'head_dim':128,'num_key_value_heads':4,"
                     "'bos_token_id':null,'eos_token_id':[5,9],'dtype':'float32','torch_dtype':'float32',"
                     "'rope_theta':250000,'rope_scaling':{" LLAMA3 "},"
                     "'rope_parameters':{'rope_theta':250000," LLAMA3 "}");
    assert_null(ag__json_get(json, "qk_norm"));
    assert_ok(read_json(json, true, &config));
    assert_string_equal(notices, "");
    ag__config_free(&config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_those_of_each_family),
        cmocka_unit_test(what_is_wrong_or_unsupported_is_named),
        cmocka_unit_test(ignored_keys_get_a_notice),
        cmocka_unit_test(both_rope_spellings_give_the_same_frequencies),
        cmocka_unit_test(an_export_is_explicit_and_has_both_rope_spellings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
